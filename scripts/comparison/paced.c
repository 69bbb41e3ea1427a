// paced IP PORT MILLISECONDS: a request of 64 bytes after each sleep of a millisecond, between two
// processes that sleep on completion events. Prints the CPU time of both for each request.

#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { SIZE = 64, SIGNAL_INTERVAL = 32 };

static char buffer[SIZE];

static void must(int is_done, const char *what) {
    if (!is_done) {
        perror(what);
        exit(1);
    }
}

static double microseconds(clockid_t clock) {
    struct timespec time;
    must(!clock_gettime(clock, &time), "read a clock");
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static struct rdma_cm_id *open_id(char **arguments, int flags) {
    struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP}, *address;
    struct ibv_qp_init_attr queue = {.cap = {2 * SIGNAL_INTERVAL, 2, 1, 1, SIZE}};
    struct rdma_cm_id *id;
    must(!rdma_getaddrinfo(arguments[1], arguments[2], &hints, &address), "resolve the address");
    must(!rdma_create_ep(&id, address, NULL, &queue), "make a queue pair");
    return id;
}

static struct ibv_mr *post_first_receive(struct rdma_cm_id *id) {
    struct ibv_mr *region = rdma_reg_msgs(id, buffer, SIZE);
    must(region && !rdma_post_recv(id, NULL, buffer, SIZE, region), "post a receive");
    return region;
}

static void receive(struct rdma_cm_id *id, struct ibv_mr *region) {
    struct ibv_wc completion;
    must(rdma_get_recv_comp(id, &completion) == 1 && !completion.status, "receive");
    must(!rdma_post_recv(id, NULL, buffer, SIZE, region), "post a receive");
}

static void send_one(struct rdma_cm_id *id, long number) {
    struct ibv_wc completion;
    int is_signalled = number % SIGNAL_INTERVAL == 0;
    if (is_signalled) {
        ibv_poll_cq(id->send_cq, 1, &completion);
    }
    int flags = IBV_SEND_INLINE | (is_signalled ? IBV_SEND_SIGNALED : 0);
    must(!rdma_post_send(id, NULL, buffer, SIZE, NULL, flags), "send");
}

static void serve(char **arguments, int ready) {
    struct rdma_cm_id *listener = open_id(arguments, RAI_PASSIVE), *id;
    must(!rdma_listen(listener, 1) && write(ready, "", 1) == 1, "listen");
    must(!rdma_get_request(listener, &id), "get a request");
    struct ibv_mr *region = post_first_receive(id);
    must(!rdma_accept(id, NULL), "accept");
    for (long number = 0;; number++) {
        receive(id, region);
        send_one(id, number);
    }
}

int main(int count, char **arguments) {
    int ready[2];
    must(count == 4 && !pipe(ready), "start");
    pid_t server = fork();
    if (server == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        serve(arguments, ready[1]);
    }
    clockid_t servers_clock;
    close(ready[1]);
    must(read(ready[0], buffer, 1) == 1 && !clock_getcpuclockid(server, &servers_clock), "start the server");
    struct rdma_cm_id *id = open_id(arguments, 0);
    struct ibv_mr *region = post_first_receive(id);
    must(!rdma_connect(id, NULL), "connect");

    double before = microseconds(CLOCK_PROCESS_CPUTIME_ID) + microseconds(servers_clock);
    double end = microseconds(CLOCK_MONOTONIC) + 1e3 * atof(arguments[3]);
    long requests = 0;
    for (; microseconds(CLOCK_MONOTONIC) < end; requests++) {
        send_one(id, requests);
        receive(id, region);
        usleep(1000);
    }
    double spent = microseconds(CLOCK_PROCESS_CPUTIME_ID) + microseconds(servers_clock) - before;
    kill(server, SIGKILL);
    printf("{\"cpu_us\": %f}\n", spent / requests);
}

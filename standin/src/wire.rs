//! The strict cards at work: carrying requests out, retrying them, and flushing them.
//!
//! Work is done after each poll and before each arming. A thread does it for programs that sleep.

use crate::{
    abi::{
        Atomic, Qp, Wc, access, completed, event, send_flag, state, status, transport, verb,
        wc_flag,
    },
    address::{Destination, GRH_LEN, MULTICAST_NUMBER, Route},
    completion::{CompletionQueue, Covers, Entry, bare},
    control::Hold,
    handle::Handle,
    memory::Buffers,
    port::{Port, mtu_bytes},
    post::{Posted, Send},
    profile::{Link, Order},
    queue::QueuePair,
    rules::{Rule, require},
    subnet,
    world::{World, lock},
};
use std::{
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::{Duration, Instant},
};

/// The retries that the first waiting send has used.
#[derive(Default)]
pub struct Retries {
    unanswered: u8,
    not_ready: u8,
    next: Option<Instant>,
}

/// Why a request did not succeed.
pub enum Setback {
    Unanswered,
    /// The peer has no receive, and gives this `min_rnr_timer`.
    NotReady(u8),
    Failed(u32),
}

/// What a receive is used up for.
pub struct Arrival<'a> {
    pub bytes: &'a [u8],
    /// Its id and queue pair number are filled in on delivery.
    pub completion: Wc,
    pub solicited: bool,
}

/// A one-sided request, as the responder sees it.
pub struct Access {
    opcode: u32,
    remote: Atomic,
    len: usize,
    payload: Vec<u8>,
    /// What a WRITE with immediate uses up a receive for.
    arrival: Option<Arrival<'static>>,
}

impl Access {
    pub fn of(send: &Send, link: Link) -> Self {
        let Send { opcode, remote, len, immediate, .. } = *send;
        let payload = if opcode < verb::READ { send.payload() } else { Vec::new() };
        let arrival = immediate.map(|_| send.arrival(link, completed::RECEIVE_WRITTEN, &[]));
        Self { opcode, remote, len, payload, arrival }
    }
}

/// The wait that a `min_rnr_timer` stands for: 10, 20, 30, 40, 60, 80, 120 µs and so on.
fn rnr_delay(code: u8) -> Duration {
    let code = if code == 0 { 32 } else { code };
    let tens = if code == 1 { 1 } else { (2 + u64::from(code % 2)) << (code / 2 - 1) };
    Duration::from_micros(10 * tens)
}

impl QueuePair {
    pub fn current(&self) -> &Send {
        &self.sends[self.sends_done]
    }

    /// Counts a retry, or gives the status that ends the request.
    fn retry(&mut self, setback: Setback) -> Result<(), u32> {
        const FOR_EVER: u8 = 7;
        const OWN_TIMEOUT: Duration = Duration::from_secs(1);
        let obeys_timeout = self.profile().obeys_ack_timeout;
        let (retries, attributes) = (&mut self.retries, &self.attributes);
        let wait = match setback {
            Setback::Failed(status) => return Err(status),
            Setback::Unanswered if attributes.timeout == 0 => Duration::from_millis(1),
            Setback::Unanswered if retries.unanswered > attributes.retry_cnt => {
                return Err(status::RETRIES_EXCEEDED);
            }
            Setback::Unanswered => {
                retries.unanswered += 1;
                let asked = Duration::from_nanos(4096 << attributes.timeout);
                if obeys_timeout { asked } else { OWN_TIMEOUT }
            }
            Setback::NotReady(_)
                if retries.not_ready == attributes.rnr_retry && retries.not_ready != FOR_EVER =>
            {
                return Err(status::RNR_RETRIES_EXCEEDED);
            }
            Setback::NotReady(timer) => {
                retries.not_ready = FOR_EVER.min(retries.not_ready + 1);
                rnr_delay(timer)
            }
        };
        retries.next = Some(Instant::now() + wait);
        Ok(())
    }
}

impl Send {
    pub fn payload(&self) -> Vec<u8> {
        self.posted.check_unchanged();
        self.inline
            .clone()
            .or_else(|| self.posted.buffers.as_ref().map(Buffers::gather))
            .unwrap_or_default()
    }

    pub fn arrival<'a>(&self, link: Link, opcode: u32, bytes: &'a [u8]) -> Arrival<'a> {
        let mut completion =
            Wc { opcode, byte_len: self.len as u32, wc_flags: 0, ..bare(0, status::SUCCESS, 0) };
        if link == Link::Ethernet {
            completion.wc_flags = wc_flag::GRH | wc_flag::IP_CSUM_OK;
        }
        if let Some(immediate) = self.immediate {
            completion.wc_flags |= wc_flag::WITH_IMM;
            completion.imm_data_invalidated_rkey_union = immediate;
        }
        Arrival { bytes, completion, solicited: self.flags & send_flag::SOLICITED != 0 }
    }
}

fn run_engine() {
    loop {
        std::thread::sleep(Duration::from_micros(200));
        let mut world = lock();
        world.work();
        if world.busy.is_empty() {
            world.engine_runs = false;
            return;
        }
    }
}

impl World {
    /// Notes that a queue pair has work.
    pub fn schedule(&mut self, handle: Handle<Qp>) {
        self.busy.insert(handle);
        if !self.engine_runs {
            // A thread names itself, so this waits for it: tests tell it from others by its name.
            let (started, named) = std::sync::mpsc::channel::<()>();
            let engine = std::thread::Builder::new().name("standin".into()).spawn(move || {
                drop(started);
                run_engine();
            });
            let _ = named.recv();
            self.engine_runs = engine.is_ok();
        }
    }

    pub fn work(&mut self) {
        if self.faults.hold == Hold::UntilArming
            && self.completion_queues.values().any(CompletionQueue::is_armed)
        {
            self.faults.hold = Hold::No;
        }
        if self.faults.hold != Hold::No {
            return;
        }
        for handle in std::mem::take(&mut self.busy) {
            if !self.cards[self.queue_pairs[handle].card].failed {
                self.run(handle);
                if self.queue_pairs[handle].state() == state::ERR {
                    self.flush(handle);
                }
            }
        }
    }

    fn run(&mut self, handle: Handle<Qp>) {
        let queue = &self.queue_pairs[handle];
        let (first, waiting) = (queue.sends_done, queue.sends.len() - queue.sends_done);
        if queue.profile().is_iwarp() {
            return self.run_stream(handle);
        } else if queue.profile().order != Order::Reversed || queue.state() != state::RTS {
            return while self.step(handle) {};
        }
        // The packets keep their order. Only the completions lose theirs, and all but the newest
        // come late, when the card has only just let go of their memory.
        while self.step(handle) {}
        let completions = self.queue_pairs[handle].send_completions;
        let entries = &mut self.completion_queues[completions].entries;
        let own = (0..entries.len()).rev().filter(|&at| {
            entries[at].queue == handle && matches!(entries[at].covers, Covers::Sends(_))
        });
        let own: Vec<_> =
            own.take(waiting.min(self.queue_pairs[handle].sends_done - first)).collect();
        own.iter()
            .zip(own.iter().rev())
            .take(own.len() / 2)
            .for_each(|(&a, &b)| entries.swap(a, b));
    }

    /// Tries the first waiting send, and returns whether to go on.
    fn step(&mut self, handle: Handle<Qp>) -> bool {
        let queue = &self.queue_pairs[handle];
        if queue.state() != state::RTS || queue.sends_done == queue.sends.len() {
            return false;
        }
        if queue.retries.next.is_some_and(|due| Instant::now() < due) {
            self.busy.insert(handle);
            return false;
        }
        let send = queue.current();
        let attempt = match queue.transport {
            _ if send.inline.is_none() && send.posted.buffers.is_none() => {
                Err(Setback::Failed(status::LOCAL_PROTECTION))
            }
            _ if send.opcode == verb::BIND => self.bind(handle, send.bind),
            _ if send.opcode == verb::INVALIDATE => self.invalidate(handle, send.remote.rkey),
            transport::RC => self.send_connected(handle),
            transport::UC => self.send_connected(handle).or(Ok(())),
            _ => {
                self.send_datagram(handle);
                Ok(())
            }
        };
        match attempt.map_err(|setback| self.queue_pairs[handle].retry(setback)) {
            Ok(()) => self.finish_send(handle, status::SUCCESS),
            Err(Ok(())) => {}
            Err(Err(status)) => {
                self.finish_send(handle, status);
                self.stop(handle);
            }
        }
        true
    }

    pub fn finish_send(&mut self, handle: Handle<Qp>, status: u32) {
        let queue = &mut self.queue_pairs[handle];
        queue.sends_done += 1;
        queue.retries = Retries::default();
        let place = queue.sends_done - 1;
        self.report_send(handle, place, status);
    }

    /// Gives the send at `place` its completion, if it gets one.
    pub fn report_send(&mut self, handle: Handle<Qp>, place: usize, status: u32) {
        let queue = &self.queue_pairs[handle];
        let send = &queue.sends[place];
        let mut completion = bare(send.posted.id, status, queue.number);
        if status == status::SUCCESS {
            completion.wc_flags = 0;
            (completion.opcode, completion.byte_len) = match send.opcode {
                verb::SEND | verb::SEND_WITH_IMM => (completed::SEND, completion.byte_len),
                verb::WRITE | verb::WRITE_WITH_IMM => (completed::WRITE, completion.byte_len),
                verb::READ => (completed::READ, send.len as u32),
                verb::COMPARE_SWAP => (completed::COMPARE_SWAP, 8),
                verb::BIND => (completed::BIND, completion.byte_len),
                verb::INVALIDATE => (completed::INVALIDATE, completion.byte_len),
                _ => (completed::FETCH_ADD, 8),
            };
        }
        let reported = send.flags & send_flag::SIGNALED != 0
            || match status {
                status::SUCCESS => false,
                status::FLUSHED => queue.profile().flushes_unsignalled,
                _ => true,
            };
        let covers = Covers::Sends(queue.sends_retired + place as u64);
        if reported {
            let completions = queue.send_completions;
            self.complete(completions, Entry { completion, queue: handle, covers }, false);
        }
    }

    fn finish_receive(
        &mut self,
        handle: Handle<Qp>,
        receive: Posted,
        completion: Wc,
        solicited: bool,
    ) {
        receive.check_unchanged();
        let queue = &self.queue_pairs[handle];
        let completions = queue.receive_completions;
        if !queue.shared.is_null() {
            self.completion_queues[completions].owe();
        }
        let completion = Wc { wr_id: receive.id, qp_num: queue.number, ..completion };
        self.complete(
            completions,
            Entry { completion, queue: handle, covers: Covers::Receive(receive) },
            solicited,
        );
    }

    /// Receives go first, so that their flushes can precede the failure that caused them.
    fn flush(&mut self, handle: Handle<Qp>) {
        loop {
            let waiting = &mut self.queue_pairs[handle].receives.waiting;
            if waiting.front().is_none_or(|receive| receive.ignored) {
                break;
            }
            let receive = waiting.pop_front().expect("it has a front");
            self.finish_receive(handle, receive, bare(0, status::FLUSHED, 0), false);
        }
        loop {
            let queue = &self.queue_pairs[handle];
            if queue.sends.get(queue.sends_done).is_none_or(|send| send.posted.ignored) {
                break;
            }
            self.finish_send(handle, status::FLUSHED);
        }
        if std::mem::take(&mut self.queue_pairs[handle].owes_last_event) {
            self.raise(handle.read().context, event::LAST_WQE_REACHED, handle.0);
        }
    }

    /// Whether a packet from `sender` is taken in by `receiver` at `port`.
    fn hears(&self, sender: &QueuePair, receiver: &QueuePair, port: Port) -> bool {
        const FULL_MEMBER: u16 = 0x8000;
        matches!(receiver.state(), state::RTR | state::RTS)
            && receiver.transport == sender.transport
            && receiver.port() == port
            && self.joins([port, sender.port()])
            && (sender.pkey() ^ receiver.pkey()) & !FULL_MEMBER == 0
            && (sender.pkey() | receiver.pkey()) & FULL_MEMBER != 0
    }

    fn listener(&self, sender: &QueuePair, to: Destination, number: u32) -> Option<Handle<Qp>> {
        let Destination::Port(port) = to else { return None };
        let handle = *self.cards[port.card].numbers.get(&number)?;
        self.hears(sender, &self.queue_pairs[handle], port).then_some(handle)
    }

    pub fn deliver(&mut self, handle: Handle<Qp>, arrival: &Arrival<'_>) -> Result<(), Setback> {
        let timer = self.queue_pairs[handle].attributes.min_rnr_timer;
        let mut receive =
            self.receives_of(handle).waiting.pop_front().ok_or(Setback::NotReady(timer))?;
        let (here, there) = match &receive.buffers {
            None => (status::LOCAL_PROTECTION, status::REMOTE_OPERATION),
            Some(buffers) if buffers.len() < arrival.bytes.len() => {
                (status::LOCAL_LENGTH, status::REMOTE_INVALID_REQUEST)
            }
            Some(_) => {
                receive.fill(arrival.bytes);
                self.finish_receive(handle, receive, arrival.completion, arrival.solicited);
                return Ok(());
            }
        };
        self.finish_receive(handle, receive, bare(0, here, 0), false);
        self.stop(handle);
        Err(Setback::Failed(there))
    }

    fn send_datagram(&mut self, handle: Handle<Qp>) {
        const USE_OWN_QKEY: u32 = 1 << 31;
        let queue = &self.queue_pairs[handle];
        let send = queue.current();
        let route: Route = self.routes[send.ud.ah].1;
        let qkey = if send.ud.remote_qkey & USE_OWN_QKEY != 0 {
            queue.attributes.qkey
        } else {
            send.ud.remote_qkey
        };
        let receivers = match route.to {
            Destination::Group(..) if send.ud.remote_qpn == MULTICAST_NUMBER => {
                // Only now, since one that merely attaches has a handle and cannot know the path.
                subnet::check_way_to_group(route.attributes);
                self.queue_pairs.select(|member| {
                    member.groups.contains(&route.to) && self.hears(queue, member, member.port())
                })
            }
            Destination::SubnetManager if send.ud.remote_qpn == 1 => {
                self.queue_pairs.select(|it| {
                    it.attributes.qkey == subnet::MAD_QKEY
                        && self.hears(queue, it, subnet::MANAGER_PORT)
                })
            }
            to => Vec::from_iter(self.listener(queue, to, send.ud.remote_qpn)),
        };
        let len = send.len;
        let bytes = [&route.header(len)[..], &send.payload()].concat();
        let mut arrival = send.arrival(queue.profile().link, completed::RECEIVE, &bytes);
        let completion = &mut arrival.completion;
        completion.byte_len += GRH_LEN as u32;
        completion.src_qp = queue.number;
        completion.wc_flags |= if route.has_header() { wc_flag::GRH } else { 0 };
        if queue.profile().link == Link::InfiniBand {
            let path_bits = (1 << Port::LMC) - 1;
            completion.slid =
                route.from.lid() | u16::from(route.attributes.src_path_bits & path_bits);
            completion.dlid_path_bits = route.attributes.dlid as u8 & path_bits;
            completion.sl = route.attributes.sl;
        }
        for receiver in receivers {
            let queue = &self.queue_pairs[receiver];
            if queue.attributes.qkey == qkey && len <= mtu_bytes(queue.port().mtu()) {
                // A datagram's sender hears of no setback.
                _ = self.deliver(receiver, &arrival);
            }
        }
    }

    /// The queue pair at the other end, if it is connected to this one and expects this message.
    fn peer_of(&self, queue: &QueuePair) -> Option<Handle<Qp>> {
        let handle = self.listener(queue, queue.route?.to, queue.attributes.dest_qp_num)?;
        let peer = &self.queue_pairs[handle];
        let answers = peer.route?.to == Destination::Port(queue.port())
            && peer.attributes.dest_qp_num == queue.number
            && peer.attributes.rq_psn == queue.attributes.sq_psn;
        (answers || queue.transport == transport::UC).then_some(handle)
    }

    fn send_connected(&mut self, handle: Handle<Qp>) -> Result<(), Setback> {
        let queue = &self.queue_pairs[handle];
        let target = self.peer_of(queue).ok_or(Setback::Unanswered)?;
        let (ours, theirs) = (queue.attributes, self.queue_pairs[target].attributes);
        require!(ours.path_mtu == theirs.path_mtu, Rule::Mtu, "the two ends use different MTUs");
        let options = [queue, &self.queue_pairs[target]].map(|end| end.ece.unwrap_or(0));
        require!(options[0] == options[1], Rule::AgreedOptions, "the two ends have {options:?}");
        let opcode = queue.current().opcode;
        if opcode >= verb::READ {
            let (asked, served) = (ours.max_rd_atomic, theirs.max_dest_rd_atomic);
            require!(
                (1..=served).contains(&asked),
                Rule::ResponderResources,
                "{asked} may be outstanding, and the peer serves {served}"
            );
        }
        if !std::mem::replace(&mut self.queue_pairs[target].established, true)
            && theirs.qp_state == state::RTR
        {
            self.raise(target.read().context, event::COMM_EST, target.0);
        }
        if matches!(opcode, verb::SEND | verb::SEND_WITH_IMM) {
            if self.receives_of(target).waiting.is_empty() {
                return Err(Setback::NotReady(theirs.min_rnr_timer));
            }
            let queue = &self.queue_pairs[handle];
            let (send, link) = (queue.current(), queue.profile().link);
            let payload = send.payload();
            let arrival = send.arrival(link, completed::RECEIVE, &payload);
            self.deliver(target, &arrival)?;
        } else {
            let place = self.queue_pairs[handle].sends_done;
            let send = &self.queue_pairs[handle].sends[place];
            let answer = self.access_remotely(
                target,
                &Access::of(send, self.queue_pairs[target].profile().link),
            )?;
            self.queue_pairs[handle].sends[place].posted.fill(&answer);
        }
        let next = (ours.sq_psn + 1) % (1 << 24);
        self.queue_pairs[handle].attributes.sq_psn = next;
        self.queue_pairs[target].attributes.rq_psn = next;
        Ok(())
    }

    /// Gives the bytes of the answer.
    pub fn access_remotely(
        &mut self,
        target: Handle<Qp>,
        send: &Access,
    ) -> Result<Vec<u8>, Setback> {
        let peer = &self.queue_pairs[target];
        let Atomic { remote_addr, compare_add, swap, rkey } = send.remote;
        let right = match send.opcode {
            verb::WRITE | verb::WRITE_WITH_IMM => access::REMOTE_WRITE,
            verb::READ => access::REMOTE_READ,
            _ => access::REMOTE_ATOMIC,
        };
        if peer.attributes.qp_access_flags & right == 0
            || (right == access::REMOTE_ATOMIC && remote_addr % 8 != 0)
        {
            return Err(self.refuse(target, event::QP_REQ_ERR, status::REMOTE_INVALID_REQUEST));
        }
        let window = self.reach_through(target, (remote_addr, send.len), rkey, right);
        let Some(window) = window.filter(|_| rkey != 0 || !peer.profile().checks_empty_key) else {
            return Err(self.refuse(target, event::QP_ACCESS_ERR, status::REMOTE_ACCESS));
        };
        Ok(match send.opcode {
            verb::WRITE | verb::WRITE_WITH_IMM => {
                window.scatter(&send.payload);
                send.arrival.iter().try_for_each(|arrival| self.deliver(target, arrival))?;
                Vec::new()
            }
            verb::READ => window.gather(),
            opcode => {
                // SAFETY: the word is registered, writable and aligned, as was checked above.
                let word = unsafe { AtomicU64::from_ptr(window.start().cast()) };
                let old = match opcode {
                    verb::FETCH_ADD => word.fetch_add(compare_add, SeqCst),
                    _ => word
                        .compare_exchange(compare_add, swap, SeqCst, SeqCst)
                        .unwrap_or_else(|old| old),
                };
                old.to_ne_bytes().to_vec()
            }
        })
    }

    /// A reliable responder stops at a request that it must refuse. An unreliable one drops it.
    pub fn refuse(&mut self, target: Handle<Qp>, event_type: u32, status: u32) -> Setback {
        if self.queue_pairs[target].transport == transport::RC {
            self.raise(target.read().context, event_type, target.0);
            self.stop(target);
        }
        Setback::Failed(status)
    }
}

# Sets up the guest's network and its two devices, of the kind $provider, and runs the command.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
set -e
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
echo 1 >/proc/sys/net/ipv6/conf/default/keep_addr_on_down
echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
ip -batch - <<NET
link set lo up
link add veth0 mtu 9000 type veth peer name veth1 mtu 9000
address add 192.0.2.1/24 dev veth0
address add 192.0.2.2/24 dev veth1
link set veth0 up
link set veth1 up
NET
for end in 0 1; do rdma link add $provider$end type $provider netdev veth$end; done
# IPv6 would deliver to a local address through lo, where no device listens. So what leaves by one
# end for the other end's address looks in the main table first.
ip -6 -batch - <<NET
address add 2001:db8::1/64 dev veth0
address add 2001:db8::2/64 dev veth1
rule add pref 20 lookup local
rule del pref 0
rule add pref 10 oif veth0 to 2001:db8::2 lookup main
rule add pref 10 oif veth1 to 2001:db8::1 lookup main
NET
# What udev would do.
chmod a+rw /dev/infiniband/{uverbs*,rdma_cm} /dev/null /dev/zero /dev/urandom
# QEMU 7 can crash a kernel that patches its own code on two CPUs, as it does all through boot.
echo 1 >/sys/devices/system/cpu/cpu1/online
ulimit -l unlimited
set +e
bash /job/command </dev/null 2>&1 | cat >"$(echo /dev/vport*p1)"
echo "${PIPESTATUS[0]}" >/job/status
sync
echo o >/proc/sysrq-trigger
sleep 60

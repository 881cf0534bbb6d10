/** A second NIC for node a, with a network of its own behind it. */
export const PUBLIC = ["198.18.0.80", "2001:db8:80::80"];
export const PROVIDER = ["172.16.0.1", "fd16::1"];
export const SECOND = ["172.16.0.2", "fd16::2"];

/** Cables node a's eth1 to a provider, which has no route to the uplink's subnet or to the pods. */
export const addProvider = (lab) =>
  lab.machine.sh(`
    ip netns add provider; ip -n provider link set lo up
    nsenter --net=/run/netns/provider sysctl -qw net.ipv6.conf.default.dad_transmits=0
    ip -n a link add eth1 up type veth peer name eth0 netns provider; ip -n provider link set eth0 up
    ip -n a address add ${SECOND[0]}/24 dev eth1; ip -n a address add ${SECOND[1]}/64 dev eth1 nodad
    ip -n provider address add 172.16.0.1/24 dev eth0; ip -n provider address add fd16::1/64 dev eth0 nodad
    for address in ${PUBLIC.join(" ")}; do ip -n provider address add $address dev lo; done
    until ip -n a -6 address show dev eth1 scope link -tentative | grep -q fe80; do sleep 0.05; done`);

/* What the agent tells the core. `npm run layouts` describes these structures for the agent. */
#pragma once
#include "base.h"

/*
 * An agent writes to a plugin only if both have this number. Raise it with any change to the structures that they share
 * or to what their bytes mean.
 */
#define TABLE_LAYOUT 3

struct prefix {
	__u32 length;
	struct address address;
};

/* What a packet from another node's pod may reach without a tunnel. model/sources.ts says why. */
enum wire_reach { REACH_HOST, REACH_FRONTENDS, REACH_PODS };

struct settings {
	/* The node's own addresses by family: in its pod ranges, and on its first uplink. */
	struct address tunnel4, tunnel6, node4, node6;
	__u32 vni, fragment_seconds, pod_mtu, uplink_mtu;
	enum wire_reach wire_reach;
	__be16 overlay_port, wireguard_port;
	/* Whether the tunnels' own packets skip the config's policy. */
	bool overlay_failsafe;
	bool encrypts, masquerades;
	/* The host does not have the tunnel addresses itself, so the core translates between those and the host's. */
	bool lends_tunnel_addresses;
	/* Linux masquerades on the uplinks too, so a flow that it has been left can stay with it whatever its route. */
	bool linux_masquerades_anywhere;
};

enum direction { INGRESS, EGRESS };

struct pod {
	/* The dataplane's number for the pod's port. */
	__u32 link;
	__u32 slot;
	/* This tells the pod from an earlier one at its address. */
	__u32 incarnation;
	/* Its bandwidth, by direction. The first is zero where there is no limit. */
	__u32 picoseconds_per_byte[2], burst_microseconds[2];
};

enum holder { HELD_BY_HOST = 1, HELD_BY_OWN_PODS, HELD_BY_OTHER_PODS };

struct source {
	enum holder holder;
	/* For another node's pods, the address that it tunnels from. This is zero for a range that no node has. */
	struct address node;
};

/* The last is for a peer's own address, which pods reach through WireGuard and hosts in the clear. */
enum peer_path { PATH_NONE, PATH_VXLAN, PATH_DIRECT, PATH_WIREGUARD, PATH_WIREGUARD_TO_HOST };

struct peer {
	enum peer_path path;
	/* The ends of the tunnel. On a direct path `remote` is the next hop, or zero where the routes know it. */
	struct address local, remote;
	/* On eBPF, the link of a path that is not VXLAN. On VPP, the id of the table that routes the path. */
	__u32 link;
	__u16 mtu;
	__u8 mac[6];
};

struct node {
	/* Its path is VXLAN if this node may open flows through it. Otherwise it only answers those that came by it. */
	struct peer tunnel;
	/* Its packets show that it runs tapwright, and so takes forwarded flows. Only the dataplane writes this. */
	__u32 forwards;
};

/* The sources of the ICMP errors that leave by an uplink. */
struct uplink {
	struct address source4, source6;
};

struct endpoint {
	struct address address;
	__be16 port;
	__u8 protocol;
	/* A frontend may have a second row, with other backends for the node's own pods. */
	bool for_pods;
};

/* A list of backends is named by a hash of itself and never changed, so a frontend swaps lists in one step. */
struct list_id {
	__u32 high, low;
};

struct frontend {
	struct list_id list;
	__u32 count, affinity_seconds;
	/* It has no backends here, although the service has some on other nodes. */
	__u32 only_elsewhere;
};

/* A frontend with source ranges has a row that bars all clients, and a longer one for each range that it serves. */
struct source_range {
	__u32 length;
	struct endpoint frontend;
	struct address client;
};

struct backend {
	struct address address;
	/* This is a hash of the address and the port. */
	__u32 salt;
	__be16 port;
	__u16 unused;
};

#define GROUP_SIZE 16

/* A list is a binary tree of groups, whose root has the number 0. backends.h says why. */
struct group_key {
	struct list_id list;
	__u32 number;
};

struct group {
	/* How many backends it holds, and how many of those its first half does. */
	__u32 count, first_count;
	/*
	 * A group of more than GROUP_SIZE is halved by this bit of its backends' address and port, counted from the
	 * left.
	 */
	__u32 bit, halves[2];
	struct backend backends[GROUP_SIZE];
};

enum action { ALLOW, DENY, REJECT };

/* A failsafe holds only for the host, or for whatever is no pod. */
enum scope { SCOPE_ALL, SCOPE_HOST, SCOPE_NOT_PODS };

struct rule {
	struct address from, from_mask, to, to_mask;
	/* ICMP rules match the type here. */
	__u16 first_port, last_port;
	__u8 version;
	bool any_protocol;
	__u8 protocol, action;
	enum scope scope;
};

#define MAX_RULES 1024

/* This is one row, so a packet sees the old rules or the new, and never a mix. */
struct policy {
	__u32 count;
	struct rule rules[MAX_RULES];
};

/* What a row of `permitted_ports` says of a flow, or an isolation of the flows that no row names. */
enum ruling { RULING_NONE, RULING_ALLOW, RULING_DENY, RULING_AUDIT };

/*
 * Each direction of a pod has a table of permits for each tier of Kubernetes' policies. A table is named by a hash of
 * the policies in it, so pods share the cluster's tiers, and a pod swaps its tables in one step.
 */
struct isolation {
	/* All are by direction. A direction that no NetworkPolicy selects has no table in `permits`. */
	struct list_id admin[2], permits[2], baseline[2];
	__u8 otherwise[2];
	/* The pod has rules by DNS name, so the agent must see its answers first. */
	bool holds_answers;
	__u8 unused;
	/* A flow of another epoch is judged again. */
	__u32 epoch;
};

struct peer_key {
	__u32 length;
	struct list_id table;
	struct address address;
};

struct port_key {
	__u32 length;
	struct list_id table;
	__u32 set;
	__u8 unused, protocol;
	__be16 port;
};

/* A block of a pod's ports whose packets go to its memif. The row has the id of VPP's table that leads there. */
struct memif_key {
	__u32 length;
	struct address pod;
	__u8 unused, protocol;
	__be16 port;
};

/* A port of a further network: a pod's interface, or a VLAN of an uplink. */
struct port_id {
	__u32 link, vlan;
};

struct network {
	/* Its ports on this node have the places below this one. Some of those may be free. */
	__u32 places;
	/* It reaches the other nodes, and its number is its VNI. */
	__u32 spans_nodes;
};

struct member_key {
	__u32 network, place;
};

struct network_port {
	__u32 network;
	__u8 mac[6];
	/* It may send from any MAC and any address. */
	bool is_router;
	__u8 unused;
};

struct station_key {
	__u32 network;
	__u8 mac[6];
	__u16 unused;
};

struct station_address {
	struct station_key station;
	struct address address;
};

/* Where a MAC was last seen: at a port, or else at another node. */
struct sighting {
	struct port_id port;
	struct address node;
	__u32 time;
};

/*
 * Each table has a name, a way to match, a number of fixed bytes, a key, a value and a capacity. The key of a PREFIX
 * table starts with its length in bits, and the longest match wins. The fixed bytes behind that length are part of
 * every prefix.
 */
#define EACH_TABLE(X) \
	X(settings, SINGLE, 0, __u32, struct settings, 1) \
	X(policy, EXACT, 0, __u32, struct policy, 1) \
	X(uplinks, EXACT, 0, __u32, struct uplink, 16) \
	X(pods, EXACT, 0, struct address, struct pod, 4096) \
	X(sources, PREFIX, 0, struct prefix, struct source, 200000) \
	X(peers, PREFIX, 0, struct prefix, struct peer, 160000) \
	X(nodes, EXACT, 0, struct address, struct node, 160000) \
	X(frontends, EXACT, 0, struct endpoint, struct frontend, 131072) \
	X(backends, EXACT, 0, struct group_key, struct group, 262144) \
	X(source_ranges, PREFIX, 20, struct source_range, __u32, 65536) \
	X(unmasqueraded, PREFIX, 0, struct prefix, __u32, 1024) \
	X(masquerade_sources, PREFIX, 0, struct prefix, struct address, 2097152) \
	X(ruled_routes, PREFIX, 0, struct prefix, __u32, 4096) \
	X(isolated, EXACT, 0, struct address, struct isolation, 4096) \
	X(permitted_peers, PREFIX, 8, struct peer_key, __u32, 2097152) \
	X(permitted_ports, PREFIX, 12, struct port_key, __u32, 2097152) \
	X(memif_ports, PREFIX, 16, struct memif_key, __u32, 524288) \
	X(networks, EXACT, 0, __u32, struct network, 2048) \
	X(members, EXACT, 0, struct member_key, struct port_id, 4096) \
	X(network_ports, EXACT, 0, struct port_id, struct network_port, 4096) \
	X(stations, EXACT, 0, struct station_key, struct port_id, 4096) \
	X(station_addresses, EXACT, 0, struct station_address, __u32, 32768) \
	X(network_peers, EXACT, 0, struct address, struct peer, 16384) \
	X(flooded_peers, EXACT, 0, __u32, struct address, 16384)

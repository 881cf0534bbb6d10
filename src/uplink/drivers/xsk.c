/* Hands every frame to the AF_XDP socket of its queue. VPP fills the map, which it finds by this name. */
#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

char licence[] SEC("license") = "Dual BSD/GPL";

struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__uint(key_size, sizeof(__u32));
	__uint(value_size, sizeof(__u32));
	__uint(max_entries, 64);
} xsks_map SEC(".maps");

SEC("xdp")
int to_vpp(struct xdp_md *frame)
{
	return bpf_redirect_map(&xsks_map, frame->rx_queue_index, XDP_DROP);
}

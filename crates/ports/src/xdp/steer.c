/* The XDP program. It redirects to Lanegate's AF_XDP sockets the underlay's datagrams, packets routed into a tunnel and
 * the NAT's inbound packets. All else goes to the kernel. The map layouts must match program.rs.
 *
 * Its object is checked in, so that installing needs no clang: run scripts/build-xdp.sh after a change. */
#include <stdbool.h>

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define BSWAP16(word) __builtin_bswap16(word)

static void *(*const lookup)(const void *, const void *) = (void *)BPF_FUNC_map_lookup_elem;
static long (*const update)(const void *, const void *, const void *, __u64) = (void *)BPF_FUNC_map_update_elem;
static long (*const redirect)(const void *, __u64, __u64) = (void *)BPF_FUNC_redirect_map;
static void *(*const reserve)(const void *, __u64, __u64) = (void *)BPF_FUNC_ringbuf_reserve;
static void (*const submit)(void *, __u64) = (void *)BPF_FUNC_ringbuf_submit;

#define DHCP_CLIENT_OFFSET 28
/* The longest frame that an XDP port takes, rounded up to whole words. */
#define MAX_FRAME_LEN 3520

/* Flags that classify a destination: routed into a tunnel, a port's own address, a NAT address, the address that port
 * forwards apply to. Packets to a destination with none go to the kernel. */
enum { TUNNEL = 1, OWN = 2, NAT = 4, FORWARDS = 8 };

/* Who gets a packet. The kernel can pass an underlay datagram on to Lanegate's UDP socket, so it gets one that cannot
 * be redirected. Both get a fragment that has overtaken the first of its packet, which alone tells whose it is. */
enum owner { KERNEL, LANEGATE, LANEGATE_OR_KERNEL, BOTH };

struct port {
	__u8 mac[ETH_ALEN];
	__u16 first_socket, queues;
	__u16 listen_udp, listen_tcp;
	__u16 has_nat, first_nat_port, last_nat_port;
	__u16 is_bridge;
	/* The UDP port for ESP in UDP. Zero if the gateway takes no ESP at all. */
	__u16 listen_esp;
};

/* The key of `destinations`. The IP version is part of the prefix, so that ::/0 does not cover IPv4. */
struct destination {
	__u32 prefix_len;
	__u32 version;
	__u32 address[4];
};

struct fragment_key {
	__u32 source[4], destination[4], id;
};

struct early_fragment {
	__u32 link, len;
	__u8 frame[MAX_FRAME_LEN];
};

struct map {
	__u32 type, key_len, value_len, entries, flags;
};

struct map ports SECTION("maps") = { BPF_MAP_TYPE_HASH, 4, sizeof(struct port), 32, 0 };
struct map sockets SECTION("maps") = { BPF_MAP_TYPE_XSKMAP, 4, 4, 8192, 0 };
struct map destinations SECTION("maps") = { BPF_MAP_TYPE_LPM_TRIE, sizeof(struct destination), 1, 1 << 23,
					    BPF_F_NO_PREALLOC };
/* The NAT's port forwards, keyed by IP version << 24 | protocol << 16 | TCP or UDP port. */
struct map forwards SECTION("maps") = { BPF_MAP_TYPE_HASH, 4, 1, 8192, BPF_F_NO_PREALLOC };
/* A use count for each ICMP identifier, kept by the NAT. Replies with an unused one are for the host's ping. */
struct map echo_ids SECTION("maps") = { BPF_MAP_TYPE_ARRAY, 4, 2 << 16, 1, BPF_F_MMAPABLE };
/* The SPIs of the SAs that the kernel itself carries. */
struct map spis_of_host SECTION("maps") = { BPF_MAP_TYPE_HASH, 4, 1, 1 << 17, BPF_F_NO_PREALLOC };
/* The owners of the fragmented packets that may be the NAT's or ESP. Later fragments have no transport header to
 * classify by. */
struct map fragments SECTION("maps") = { BPF_MAP_TYPE_LRU_HASH, sizeof(struct fragment_key), 1, 4096, 0 };
struct map early_fragments SECTION("maps") = { BPF_MAP_TYPE_RINGBUF, 0, 0, 1 << 20, 0 };
/* How many packets could not be handed to Lanegate, by the index of their port's first socket. */
struct map missed SECTION("maps") = { BPF_MAP_TYPE_ARRAY, 4, 8, 8192, 0 };

/* The start of a UDP, TCP, ICMP or ESP header. */
union transport_header {
	struct {
		__be16 source, destination, udp_len;
	};
	__be32 spi;
	struct {
		__u8 type, code;
		__be16 checksum, id, sequence;
	};
};

struct packet {
	const union transport_header *transport;
	const void *end;
	__u32 version, protocol;
	bool is_fragment, is_later_fragment;
	struct fragment_key key;
};

struct vlan_tag {
	__be16 id, type;
};

struct fragment_header {
	__u8 next, reserved;
	__be16 offset_and_more;
	__u32 id;
};

INLINE bool parse_v4(const struct iphdr *ip, struct packet *packet)
{
	if ((const void *)(ip + 1) > packet->end || ip->version != 4 || ip->ihl < 5)
		return false;
	packet->key = (struct fragment_key){ { ip->saddr }, { ip->daddr }, (__u32)ip->protocol << 16 | ip->id };
	packet->protocol = ip->protocol;
	packet->is_fragment = ip->frag_off & BSWAP16(0x3fff);
	packet->is_later_fragment = ip->frag_off & BSWAP16(0x1fff);
	packet->transport = (const void *)((const __u8 *)ip + ip->ihl * 4);
	return true;
}

INLINE bool parse_v6(const struct ipv6hdr *ip, struct packet *packet)
{
	if ((const void *)(ip + 1) > packet->end || ip->version != 6)
		return false;
	__builtin_memcpy(packet->key.source, &ip->saddr, sizeof(ip->saddr));
	__builtin_memcpy(packet->key.destination, &ip->daddr, sizeof(ip->daddr));
	packet->protocol = ip->nexthdr;
	packet->transport = (const void *)(ip + 1);
	if (ip->nexthdr != IPPROTO_FRAGMENT)
		return true;

	const struct fragment_header *fragment = (const void *)(ip + 1);
	if ((const void *)(fragment + 1) > packet->end)
		return true;
	packet->key.id = fragment->id;
	packet->protocol = fragment->next;
	packet->is_fragment = true;
	packet->is_later_fragment = fragment->offset_and_more & BSWAP16(0xfff8);
	packet->transport = (const void *)(fragment + 1);
	return true;
}

INLINE bool parse(const void *ip, struct packet *packet)
{
	return packet->version == 4 ? parse_v4(ip, packet) : parse_v6(ip, packet);
}

INLINE bool is_port_mac(const struct port *port, const __u8 *mac)
{
	__u8 difference = 0;
	for (int at = 0; at < ETH_ALEN; at++)
		difference |= (__u8)(mac[at] ^ port->mac[at]);
	return difference == 0;
}

INLINE bool has_ports(const struct packet *packet)
{
	return packet->protocol == IPPROTO_UDP || packet->protocol == IPPROTO_TCP;
}

INLINE bool is_icmp(const struct packet *packet)
{
	return packet->protocol == (packet->version == 4 ? IPPROTO_ICMP : IPPROTO_ICMPV6);
}

INLINE bool is_nat_port(const struct port *port, __u8 class, const struct packet *packet, __u16 number)
{
	if (!(class & NAT) || number == (packet->protocol == IPPROTO_UDP ? port->listen_udp : port->listen_tcp))
		return false;
	__u32 key = packet->version << 24 | packet->protocol << 16 | number;
	return (number >= port->first_nat_port && number <= port->last_nat_port) ||
	       ((class & FORWARDS) && lookup(&forwards, &key));
}

INLINE bool is_nat_id(__u8 class, __u16 id)
{
	__u32 index = 0;
	const __u16 *counts = lookup(&echo_ids, &index);
	return (class & NAT) && counts && counts[id] > 0;
}

/* Whether the packet is ESP for Lanegate, given its UDP port on our side. IKE starts with four zero bytes there, and a
 * NAT keepalive is too short. */
INLINE bool is_esp(const struct port *port, const struct packet *packet, __be16 our_port)
{
	const union transport_header *esp = packet->transport;
	if (packet->protocol == IPPROTO_UDP && our_port == BSWAP16(port->listen_esp) && BSWAP16(esp->udp_len) >= 16)
		esp++;
	else if (packet->protocol != IPPROTO_ESP)
		return false;
	if (!port->listen_esp || (const void *)(esp + 1) > packet->end)
		return false;
	__u32 spi = __builtin_bswap32(esp->spi);
	return spi != 0 && !lookup(&spis_of_host, &spi);
}

/* An ICMP error goes to the sender of the packet that it quotes. Packet Too Big about an underlay datagram goes to
 * Lanegate, because those datagrams bypass the kernel and its path MTU cache. */
INLINE bool is_error_for_lanegate(const struct port *port, __u8 class, const struct packet *error)
{
	struct packet quoted = { .end = error->end, .version = error->version };
	if (!parse(error->transport + 1, &quoted) || quoted.is_later_fragment ||
	    (const void *)(quoted.transport + 1) > quoted.end)
		return false;
	bool is_too_big = error->version == 6 && error->transport->type == 2;
	if (is_too_big && is_esp(port, &quoted, quoted.transport->source))
		return true;
	if (!has_ports(&quoted))
		return is_icmp(&quoted) && is_nat_id(class, BSWAP16(quoted.transport->id));
	__u16 number = BSWAP16(quoted.transport->source);
	return (is_too_big && quoted.protocol == IPPROTO_UDP && number == port->listen_udp) ||
	       is_nat_port(port, class, &quoted, number);
}

/* Classifies a packet to a port's address by its transport header. It may be a first fragment. */
INLINE enum owner owner_by_header(const struct port *port, __u8 class, const struct packet *packet)
{
	if ((const void *)(packet->transport + 1) > packet->end)
		return KERNEL;
	if (is_esp(port, packet, packet->transport->destination))
		return LANEGATE;
	if (has_ports(packet)) {
		__u16 number = BSWAP16(packet->transport->destination);
		/* Fragmented underlay datagrams go to the kernel, which reassembles them for our UDP socket. */
		if (packet->protocol == IPPROTO_UDP && number == port->listen_udp && !packet->is_fragment)
			return LANEGATE_OR_KERNEL;
		return is_nat_port(port, class, packet, number) ? LANEGATE : KERNEL;
	}
	if (!is_icmp(packet))
		return KERNEL;
	__u8 type = packet->transport->type;
	if (packet->version == 4 ? type == 0 || type == 14 : type == 129)
		return is_nat_id(class, BSWAP16(packet->transport->id)) ? LANEGATE : KERNEL;
	bool is_error = packet->version == 4 ? type == 3 || type == 11 || type == 12 : type >= 1 && type <= 4;
	return is_error && is_error_for_lanegate(port, class, packet) ? LANEGATE : KERNEL;
}

/* A DHCP reply goes to an address that the host does not have yet, and that a peer's prefix may cover. */
INLINE bool is_dhcp_reply_for_host(const struct port *port, const struct packet *packet)
{
	const __u8 *client = (const __u8 *)(packet->transport + 1) + DHCP_CLIENT_OFFSET;
	return packet->version == 4 && packet->protocol == IPPROTO_UDP && !packet->is_fragment &&
	       (const void *)(client + ETH_ALEN) <= packet->end && packet->transport->source == BSWAP16(67) &&
	       packet->transport->destination == BSWAP16(68) && is_port_mac(port, client);
}

/* Keeps the kernel from forwarding the packet. The checksum is updated as in RFC 1624. */
INLINE void set_ttl_to_one(struct iphdr *ip)
{
	__u32 sum = (__u32)(__u16)~BSWAP16(ip->check) + (__u16)~(ip->ttl << 8) + (1 << 8);
	sum = (sum & 0xffff) + (sum >> 16);
	ip->check = BSWAP16((__u16)~(sum + (sum >> 16)));
	ip->ttl = 1;
}

INLINE __u8 class_of(const struct packet *packet)
{
	struct destination destination = { .prefix_len = 32 + 128, .version = packet->version };
	__builtin_memcpy(destination.address, packet->key.destination, sizeof(destination.address));
	const __u8 *found = lookup(&destinations, &destination);
	return found ? *found : 0;
}

/* Decides on a packet to a port's address. Later fragments follow the decision on their first fragment. */
INLINE enum owner owner_of(const struct port *port, __u8 class, const struct packet *packet)
{
	if (!port->has_nat)
		class = OWN;

	struct fragment_key key = packet->key;
	bool may_be_esp = port->listen_esp && (packet->protocol == IPPROTO_ESP || packet->protocol == IPPROTO_UDP);
	bool may_be_ours = (class & NAT) || may_be_esp;
	if (packet->is_later_fragment) {
		if (!may_be_ours)
			return KERNEL;
		const __u8 *known = lookup(&fragments, &key);
		return known ? *known : BOTH;
	}
	__u8 owner = (__u8)owner_by_header(port, class, packet);
	if (packet->is_fragment && may_be_ours)
		update(&fragments, &key, &owner, BPF_ANY);
	return owner;
}

INLINE void count_missed(const struct port *port)
{
	__u32 index = port->first_socket;
	__u64 *count = lookup(&missed, &index);
	if (count)
		__sync_fetch_and_add(count, 1);
}

/* Linux 5.10 has no helper that copies a packet, so this goes a word at a time. The last word may overlap another. */
INLINE bool copy_early_fragment(const struct xdp_md *context)
{
	const __u8 *start = (const void *)(long)context->data, *end = (const void *)(long)context->data_end;
	__u64 last = (__u64)(end - start) - 8;
	/* The verifier must see the bound on this very value, and not on one that the compiler derives from it. */
	__asm__ volatile("" : "+r"(last));
	if (last > MAX_FRAME_LEN - 8 || start + last + 8 > end)
		return false;
	__u64 last_word = *(const __u64 *)(start + last);
	struct early_fragment *copy = reserve(&early_fragments, sizeof(*copy), 0);
	if (!copy)
		return false;
	copy->link = context->ingress_ifindex;
	copy->len = (__u32)last + 8;
	*(__u64 *)(copy->frame + last) = last_word;
	for (__u32 at = 0; at < MAX_FRAME_LEN && start + at + 8 <= end; at += 8)
		*(__u64 *)(copy->frame + at) = *(const __u64 *)(start + at);
	submit(copy, 0);
	return true;
}

INLINE bool is_vlan_type(__be16 type)
{
	return type == BSWAP16(ETH_P_8021Q) || type == BSWAP16(ETH_P_8021AD);
}

SECTION("xdp") int lanegate(const struct xdp_md *context)
{
	__u32 link = context->ingress_ifindex, queue = context->rx_queue_index;
	const struct port *port = lookup(&ports, &link);
	struct ethhdr *ethernet = (void *)(long)context->data;
	struct packet packet = { .end = (const void *)(long)context->data_end };
	struct vlan_tag *next = (void *)(ethernet + 1);
	if (!port || (const void *)(next + 1) > packet.end)
		return XDP_PASS;
	/* A bridge also routes frames sent to a member's MAC address, so its other unicast frames are checked too. */
	bool is_for_port = is_port_mac(port, ethernet->h_dest);
	if (!is_for_port && (!port->is_bridge || (ethernet->h_dest[0] & 1)))
		return XDP_PASS;

	/* Tagged frames go to the kernel, but VLAN 0 is only a priority tag. The kernel would strip any number of
	 * those, so a frame that has another tag behind one is dropped. */
	__be16 type = ethernet->h_proto;
	if (is_vlan_type(type) && !(next->id & BSWAP16(0xfff))) {
		type = (next++)->type;
		if (is_vlan_type(type))
			return XDP_DROP;
	}
	packet.version = type == BSWAP16(ETH_P_IP) ? 4 : 6;
	if ((type != BSWAP16(ETH_P_IP) && type != BSWAP16(ETH_P_IPV6)) || !parse(next, &packet))
		return XDP_PASS;

	__u8 class = class_of(&packet);
	if (!is_for_port)
		return class & TUNNEL ? XDP_DROP : XDP_PASS;
	if ((class & TUNNEL) && is_dhcp_reply_for_host(port, &packet) &&
	    (const void *)((struct iphdr *)next + 1) <= packet.end) {
		set_ttl_to_one((struct iphdr *)next);
		return XDP_PASS;
	}
	enum owner owner = class & TUNNEL ? LANEGATE : class & OWN ? owner_of(port, class, &packet) : KERNEL;
	if (owner == BOTH && !copy_early_fragment(context))
		count_missed(port);
	if (owner == KERNEL || owner == BOTH)
		return XDP_PASS;
	if (queue < port->queues && redirect(&sockets, port->first_socket + queue, XDP_DROP) == XDP_REDIRECT)
		return XDP_REDIRECT;
	if (owner == LANEGATE_OR_KERNEL)
		return XDP_PASS;
	/* The kernel might forward a packet into a tunnel whoever sent it, and would reset a connection of the NAT. */
	count_missed(port);
	return XDP_DROP;
}

const char licence[] SECTION("license") = "MIT";

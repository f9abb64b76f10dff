/* Wraps DPDK's inline functions and structures in ordinary functions that Rust can call. ffi.rs declares them. */
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_mbuf.h>
#include <rte_memory.h>

#define BURST 64
#define RING_SIZE 1024
#define POOL_CACHE 256

/* A packet in a direct mbuf, whose header lies just before its buffer. */
struct lg_frame {
	uint8_t *buffer;
	uint16_t capacity;
	uint16_t start;
	uint16_t end;
	/* Receiving: the device verified the transport checksum. Sending: it must finish the UDP checksum. */
	bool offloaded;
};

struct lg_device {
	uint8_t mac[RTE_ETHER_ADDR_LEN];
	bool finishes_checksums;
	/* In: the number of queues wanted. Out: the number configured. */
	uint16_t queues;
	uint16_t ring_size;
	/* The step that failed, worded to follow "DPDK cannot". */
	const char *step;
};

static struct rte_mbuf *mbuf_of(uint8_t *buffer)
{
	return (struct rte_mbuf *)(void *)buffer - 1;
}

static struct lg_frame frame_of(const struct rte_mbuf *mbuf)
{
	return (struct lg_frame){
		.buffer = mbuf->buf_addr,
		.capacity = mbuf->buf_len,
		.start = mbuf->data_off,
		.end = (uint16_t)(mbuf->data_off + mbuf->data_len),
		.offloaded = (mbuf->ol_flags & RTE_MBUF_F_RX_L4_CKSUM_MASK) == RTE_MBUF_F_RX_L4_CKSUM_GOOD,
	};
}

int lg_errno(void)
{
	return rte_errno;
}

struct rte_mempool *lg_pool_create(uint32_t count, uint16_t data_len, int socket)
{
	return rte_pktmbuf_pool_create("lanegate", count, POOL_CACHE, 0, (uint16_t)(RTE_PKTMBUF_HEADROOM + data_len),
				       socket);
}

struct file_search {
	int above;
	int lowest;
};

static int visit_segment(const struct rte_memseg_list *list, const struct rte_memseg *segment, void *argument)
{
	struct file_search *search = argument;
	int file = list->external ? -1 : rte_memseg_get_fd_thread_unsafe(segment);
	if (file > search->above && (search->lowest < 0 || file < search->lowest))
		search->lowest = file;
	return 0;
}

/* The lowest descriptor greater than `above` among the files that back DPDK's memory, or -1. */
int lg_next_memory_file(int above)
{
	struct file_search search = {.above = above, .lowest = -1};
	(void)rte_memseg_walk(visit_segment, &search);
	return search.lowest;
}

static int configure(uint16_t port, uint16_t mtu, struct lg_device *device)
{
	struct rte_eth_dev_info info;
	device->step = "read the capabilities of";
	int result = rte_eth_dev_info_get(port, &info);
	if (result < 0)
		return result;

	struct rte_eth_conf conf;
	memset(&conf, 0, sizeof(conf));
	/* On virtio and vhost, this offload lets the other side send partial checksums, which we would forward
	 * unfinished. */
	if (strstr(info.driver_name, "virtio") == NULL && strstr(info.driver_name, "vhost") == NULL)
		conf.rxmode.offloads = info.rx_offload_capa & RTE_ETH_RX_OFFLOAD_CHECKSUM;
	conf.txmode.offloads = info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_UDP_CKSUM;
	device->finishes_checksums = conf.txmode.offloads != 0;
	int max_queues = RTE_MIN(info.max_rx_queues, info.max_tx_queues);
	if (device->queues > max_queues)
		device->queues = (uint16_t)max_queues;
	if (device->queues == 0)
		device->queues = 1;
	/* RSS must hash UDP and TCP ports too, because peers behind one NAT address differ only in those. */
	uint64_t hashed = info.flow_type_rss_offloads & (RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP | RTE_ETH_RSS_TCP);
	if (device->queues > 1 && hashed != 0) {
		conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
		conf.rx_adv_conf.rss_conf.rss_hf = hashed;
	}
	device->step = "configure";
	result = rte_eth_dev_configure(port, device->queues, device->queues, &conf);
	if (result < 0 || mtu <= RTE_ETHER_MTU)
		return result;

	device->step = "set the MTU of";
	return rte_eth_dev_set_mtu(port, mtu);
}

int lg_port_start(uint16_t port, struct rte_mempool *pool, uint16_t mtu, struct lg_device *device)
{
	int result = configure(port, mtu, device);
	if (result < 0)
		return result;

	uint16_t rx_size = RING_SIZE, tx_size = RING_SIZE;
	unsigned int socket = (unsigned int)rte_eth_dev_socket_id(port);
	device->step = "set up the queues of";
	if ((result = rte_eth_dev_adjust_nb_rx_tx_desc(port, &rx_size, &tx_size)) < 0)
		return result;
	device->ring_size = rx_size;
	for (uint16_t queue = 0; queue < device->queues; queue++) {
		if ((result = rte_eth_rx_queue_setup(port, queue, rx_size, socket, NULL, pool)) < 0 ||
		    (result = rte_eth_tx_queue_setup(port, queue, tx_size, socket, NULL)) < 0)
			return result;
	}

	struct rte_ether_addr mac;
	device->step = "start";
	if ((result = rte_eth_dev_start(port)) < 0 || (result = rte_eth_macaddr_get(port, &mac)) < 0)
		return result;
	memcpy(device->mac, mac.addr_bytes, sizeof(device->mac));
	/* IPv6 neighbour discovery needs multicast. A device that lacks this setting passes multicast anyway. */
	(void)rte_eth_allmulticast_enable(port);
	return 0;
}

/* Fills up to BURST frames. Packets that are not in one direct mbuf of our pool are freed and counted. */
uint16_t lg_receive(uint16_t port, uint16_t queue, const struct rte_mempool *pool, struct lg_frame *frames,
		    uint16_t *unusable)
{
	struct rte_mbuf *mbufs[BURST];
	uint16_t count = rte_eth_rx_burst(port, queue, mbufs, BURST), kept = 0;
	for (uint16_t at = 0; at < count; at++) {
		struct rte_mbuf *mbuf = mbufs[at];
		if (unlikely(mbuf->nb_segs != 1 || mbuf->pool != pool || !RTE_MBUF_DIRECT(mbuf) ||
			     mbuf->data_off + mbuf->data_len > mbuf->buf_len)) {
			rte_pktmbuf_free(mbuf);
			continue;
		}
		frames[kept++] = frame_of(mbuf);
	}
	*unusable = (uint16_t)(count - kept);
	return kept;
}

/* Whether more than `count` packets wait in the receive ring. False if the driver cannot tell. */
bool lg_rx_backlog_exceeds(uint16_t port, uint16_t queue, uint16_t count)
{
	return rte_eth_rx_descriptor_status(port, queue, count) == RTE_ETH_RX_DESC_DONE;
}

uint64_t lg_missed(uint16_t port)
{
	struct rte_eth_stats stats;
	return rte_eth_stats_get(port, &stats) == 0 ? stats.imissed : 0;
}

uint64_t lg_send_errors(uint16_t port)
{
	struct rte_eth_stats stats;
	return rte_eth_stats_get(port, &stats) == 0 ? stats.oerrors : 0;
}

/* False if the driver cannot tell. */
bool lg_is_link_down(uint16_t port)
{
	struct rte_eth_link link;
	return rte_eth_link_get_nowait(port, &link) == 0 && link.link_status == RTE_ETH_LINK_DOWN;
}

#define SHORTEST_UDP_FRAME (sizeof(struct rte_ether_hdr) + sizeof(struct rte_ipv4_hdr) + sizeof(struct rte_udp_hdr))

static void request_udp_checksum(struct rte_mbuf *mbuf)
{
	const struct rte_ether_hdr *ethernet = rte_pktmbuf_mtod(mbuf, const struct rte_ether_hdr *);
	bool is_tagged = ethernet->ether_type == RTE_BE16(RTE_ETHER_TYPE_VLAN);
	mbuf->l2_len = is_tagged ? sizeof(*ethernet) + sizeof(struct rte_vlan_hdr) : sizeof(*ethernet);
	bool is_v4 = *rte_pktmbuf_mtod_offset(mbuf, const uint8_t *, mbuf->l2_len) >> 4 == 4;
	mbuf->ol_flags = RTE_MBUF_F_TX_UDP_CKSUM | (is_v4 ? RTE_MBUF_F_TX_IPV4 : RTE_MBUF_F_TX_IPV6);
	mbuf->l3_len = is_v4 ? sizeof(struct rte_ipv4_hdr) : sizeof(struct rte_ipv6_hdr);
	mbuf->l4_len = sizeof(struct rte_udp_hdr);
}

/* Sends up to BURST frames in order, and returns how many the driver took. The caller still owns the rest.
 * `is_rejected` tells that the first of those is at fault itself, so that the driver may well take the others. */
uint16_t lg_send(uint16_t port, uint16_t queue, const struct lg_frame *frames, uint16_t count, bool *is_rejected)
{
	struct rte_mbuf *mbufs[BURST];
	bool any_offloaded = false;
	for (uint16_t at = 0; at < count; at++) {
		struct rte_mbuf *mbuf = mbufs[at] = mbuf_of(frames[at].buffer);
		mbuf->data_off = frames[at].start;
		mbuf->pkt_len = mbuf->data_len = (uint16_t)(frames[at].end - frames[at].start);
		mbuf->ol_flags = 0;
		if (frames[at].offloaded && mbuf->data_len >= SHORTEST_UDP_FRAME) {
			request_udp_checksum(mbuf);
			any_offloaded = true;
		}
	}
	uint16_t prepared = any_offloaded ? rte_eth_tx_prepare(port, queue, mbufs, count) : count;

	/* Never an empty burst: some drivers look at the first mbuf before they look at the count. */
	uint16_t sent = 0, taken = 1;
	while (taken > 0 && sent < prepared) {
		taken = rte_eth_tx_burst(port, queue, mbufs + sent, (uint16_t)(prepared - sent));
		sent = (uint16_t)(sent + taken);
	}
	*is_rejected = sent == prepared && prepared < count;
	return sent;
}

/* A bond sends its LACP frames only within a transmit burst, and needs one every 100 ms. It accepts an empty one. */
void lg_send_lacp(uint16_t port, uint16_t queue)
{
	struct rte_mbuf *none = NULL;
	(void)rte_eth_tx_burst(port, queue, &none, 0);
}

bool lg_allocate(struct rte_mempool *pool, struct lg_frame *frame)
{
	struct rte_mbuf *mbuf = rte_pktmbuf_alloc(pool);
	if (mbuf != NULL)
		*frame = frame_of(mbuf);
	return mbuf != NULL;
}

void lg_free(uint8_t *const *buffers, size_t count)
{
	struct rte_mbuf *mbufs[BURST];
	for (size_t done = 0; done < count; done += BURST) {
		unsigned int some = (unsigned int)RTE_MIN(count - done, (size_t)BURST);
		for (unsigned int at = 0; at < some; at++)
			mbufs[at] = mbuf_of(buffers[done + at]);
		rte_pktmbuf_free_bulk(mbufs, some);
	}
}

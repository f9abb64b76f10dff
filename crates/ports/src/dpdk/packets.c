/* Wraps DPDK's inline functions for packets in ordinary ones that Rust can call. ffi.rs declares them. */
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include <rte_ethdev.h>
#include <rte_mbuf.h>

#define BURST 64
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

struct rte_mempool *lg_pool_create(uint32_t count, uint16_t data_len, int socket)
{
	return rte_pktmbuf_pool_create("lanegate", count, POOL_CACHE, 0, (uint16_t)(RTE_PKTMBUF_HEADROOM + data_len),
				       socket);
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

/* Whether the driver accepts UDP checksum offload for both IP versions. ENA offers it if it has either. */
bool lg_accepts_checksum_offload(uint16_t port, struct rte_mempool *pool)
{
	const uint8_t first_bytes[] = {RTE_IPV4_VHL_DEF, 6 << 4};
	bool accepts = true;
	for (size_t at = 0; at < RTE_DIM(first_bytes) && accepts; at++) {
		struct rte_mbuf *mbuf = rte_pktmbuf_alloc(pool);
		uint8_t *frame = mbuf == NULL ? NULL : (uint8_t *)rte_pktmbuf_append(mbuf, RTE_ETHER_MIN_LEN);
		accepts = frame != NULL;
		if (accepts) {
			memset(frame, 0, RTE_ETHER_MIN_LEN);
			frame[sizeof(struct rte_ether_hdr)] = first_bytes[at];
			request_udp_checksum(mbuf);
			accepts = rte_eth_tx_prepare(port, 0, &mbuf, 1) == 1;
		}
		rte_pktmbuf_free(mbuf);
	}
	return accepts;
}

/* Sends up to BURST frames, and returns how many the driver took. The frames after that many are replaced by those that
 * the caller still owns, which need not be the last: a bond sends on each member as many as that has room for.
 * `is_rejected` tells that the first of those is at fault itself, so that the driver may well take the others. */
uint16_t lg_send(uint16_t port, uint16_t queue, struct lg_frame *frames, uint16_t count, bool *is_rejected)
{
	struct rte_mbuf *mbufs[BURST];
	bool any_offloaded = false;
	for (uint16_t at = 0; at < count; at++) {
		struct rte_mbuf *mbuf = mbufs[at] = mbuf_of(frames[at].buffer);
		mbuf->data_off = frames[at].start;
		mbuf->pkt_len = mbuf->data_len = (uint16_t)(frames[at].end - frames[at].start);
		/* Some drivers would act on what the receiving one has noted here. */
		mbuf->ol_flags = mbuf->packet_type = 0;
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
	for (uint16_t at = sent; at < count; at++) {
		frames[at] = frame_of(mbufs[at]);
		frames[at].offloaded = (mbufs[at]->ol_flags & RTE_MBUF_F_TX_UDP_CKSUM) != 0;
	}
	return sent;
}

/* A bond accepts an empty burst, and sends its LACP frames in it. */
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

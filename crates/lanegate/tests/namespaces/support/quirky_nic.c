/* A DPDK driver for the tests, which plays the quirks of real NICs. Debian has no headers for writing a driver. So this
 * is loaded with LD_PRELOAD, and stands between the gateway and the af_packet device QUIRKY_DEVICE, which moves the
 * frames. QUIRKS lists the quirks to play:
 *
 *   other-name    The port is not named after its device, as with MANA.
 *   even-queues   The device starts only with a power of two of queues, as ixgbevf does.
 *   ipv4-offload  It offers checksum offload, and refuses it for IPv6, as ENA does.
 *   picky         It offers checksum offload, and refuses every seventh packet that asks for it.
 *   reorders      It leaves the first frame of some bursts unsent, and moves that to the array's end, as a bond does.
 *   filters       It passes only the multicast groups and VLANs that it is told of, as an untrusted iavf does.
 *
 * A frame with the EtherType HANG stops the device until it is reset, which a watchdog timer then asks for, as ENA's
 * does. The first reset fails, and each makes a pipe, as with iavf.
 * A frame with the EtherType UNPLUG removes the device. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rte_cycles.h>
#include <rte_ethdev.h>
#include <rte_ip.h>
#include <rte_timer.h>
#include <rte_udp.h>

#define HANG 0x88b5
#define UNPLUG 0x88b6
#define MAX_GROUPS 16
#define MAX_BURST 64
#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

static struct rte_eth_fp_ops real;
static uint16_t own_port;
static uint16_t queues;
static bool is_configured, filters_vlans;
static atomic_bool is_hung, is_unplugged;
static struct rte_timer watchdog;
static rte_eth_dev_cb_fn callbacks[RTE_ETH_EVENT_MAX];
static struct rte_ether_addr groups[MAX_GROUPS];
static atomic_uint group_count;
static atomic_bool vlans[RTE_ETHER_MAX_VLAN_ID + 1];
/* The mbufs of the last burst, which a NIC would still be reading. */
static struct rte_mbuf *in_flight[MAX_BURST];
static uint16_t in_flight_count;

static bool has(const char *quirk)
{
	return strstr(getenv("QUIRKS"), quirk) != NULL;
}

static bool is_ours(uint16_t port)
{
	return REAL(rte_eth_dev_get_port_by_name)(getenv("QUIRKY_DEVICE"), &own_port) == 0 && port == own_port;
}

/* A reset leaves the af_packet device running, as a confined process could not start it again. */
static bool is_running_beneath(void)
{
	return real.rx_pkt_burst != NULL;
}

static bool is_wanted(const struct rte_ether_hdr *header)
{
	if (header->ether_type == RTE_BE16(RTE_ETHER_TYPE_VLAN)) {
		const struct rte_vlan_hdr *tag = (const void *)(header + 1);
		if (!vlans[rte_be_to_cpu_16(tag->vlan_tci) & RTE_ETHER_MAX_VLAN_ID])
			return false;
	}
	bool is_listed = !rte_is_multicast_ether_addr(&header->dst_addr) || rte_is_broadcast_ether_addr(&header->dst_addr);
	for (unsigned int at = 0; at < group_count; at++)
		is_listed |= rte_is_same_ether_addr(&header->dst_addr, &groups[at]);
	return is_listed;
}

static uint16_t receive(void *queue, struct rte_mbuf **mbufs, uint16_t room)
{
	uint16_t count = real.rx_pkt_burst(queue, mbufs, room), kept = 0;
	for (uint16_t at = 0; at < count; at++) {
		const struct rte_ether_hdr *header = rte_pktmbuf_mtod(mbufs[at], const struct rte_ether_hdr *);
		if (header->ether_type == RTE_BE16(HANG))
			is_hung = true;
		if (header->ether_type == RTE_BE16(UNPLUG))
			is_unplugged = true;
		if (is_hung || is_unplugged || (has("filters") && !is_wanted(header)))
			rte_pktmbuf_free(mbufs[at]);
		else
			mbufs[kept++] = mbufs[at];
	}
	return kept;
}

static uint16_t prepare(void *queue, struct rte_mbuf **mbufs, uint16_t count)
{
	(void)queue;
	static unsigned int offloaded;
	for (uint16_t at = 0; at < count; at++) {
		uint64_t flags = mbufs[at]->ol_flags;
		if ((has("ipv4-offload") && (flags & RTE_MBUF_F_TX_IPV6) != 0) ||
		    (has("picky") && (flags & RTE_MBUF_F_TX_UDP_CKSUM) != 0 && ++offloaded % 7 == 0))
			return at;
	}
	return count;
}

/* The checksum field holds the sum of the pseudo-header. */
static void finish_checksum(struct rte_mbuf *mbuf)
{
	size_t start = (size_t)mbuf->l2_len + mbuf->l3_len;
	struct rte_udp_hdr *udp = rte_pktmbuf_mtod_offset(mbuf, struct rte_udp_hdr *, start);
	uint16_t sum = (uint16_t)~rte_raw_cksum(udp, rte_be_to_cpu_16(udp->dgram_len));
	udp->dgram_cksum = sum == 0 ? 0xffff : sum;
}

/* Ends the process if the gateway has freed an mbuf that the device owns. */
static void complete_last_burst(void)
{
	for (; in_flight_count > 0; in_flight_count--) {
		struct rte_mbuf *mbuf = in_flight[in_flight_count - 1];
		if (rte_mbuf_refcnt_read(mbuf) != 2)
			abort();
		rte_mbuf_refcnt_set(mbuf, 1);
		rte_pktmbuf_free(mbuf);
	}
}

static uint16_t send_reordering(void *queue, struct rte_mbuf **mbufs, uint16_t count)
{
	static unsigned int bursts;
	static struct rte_mbuf *left_over;
	/* The member that had no room for this frame still has none. */
	bool is_full = count == 1 && mbufs[0] == left_over;
	left_over = NULL;
	if (is_full)
		return 0;
	complete_last_burst();
	if (count > 1 && ++bursts % 8 == 0) {
		left_over = mbufs[0];
		memmove(mbufs, mbufs + 1, --count * sizeof(*mbufs));
		mbufs[count] = left_over;
	}
	/* The af_packet driver gives up one of these three references. */
	for (uint16_t at = 0; at < count; at++)
		rte_mbuf_refcnt_set(in_flight[at] = mbufs[at], 3);
	in_flight_count = real.tx_pkt_burst(queue, mbufs, count);
	for (uint16_t at = in_flight_count; at < count; at++)
		rte_mbuf_refcnt_set(mbufs[at], 1);
	return in_flight_count;
}

static uint16_t transmit(void *queue, struct rte_mbuf **mbufs, uint16_t count)
{
	if (is_hung || is_unplugged)
		return 0;
	for (uint16_t at = 0; at < count; at++) {
		if ((mbufs[at]->ol_flags & RTE_MBUF_F_TX_UDP_CKSUM) != 0)
			finish_checksum(mbufs[at]);
	}
	return has("reorders") ? send_reordering(queue, mbufs, count) : real.tx_pkt_burst(queue, mbufs, count);
}

static void check_health(struct rte_timer *timer, void *argument)
{
	(void)timer;
	(void)argument;
	enum rte_eth_event_type event = is_unplugged ? RTE_ETH_EVENT_INTR_RMV : RTE_ETH_EVENT_INTR_RESET;
	if ((is_hung || is_unplugged) && callbacks[event] != NULL)
		(void)callbacks[event](own_port, event, NULL, NULL);
}

int rte_eth_dev_get_port_by_name(const char *name, uint16_t *port)
{
	bool is_hidden = has("other-name") && strcmp(name, getenv("QUIRKY_DEVICE")) == 0;
	return is_hidden ? -ENODEV : REAL(rte_eth_dev_get_port_by_name)(name, port);
}

int rte_eth_dev_info_get(uint16_t port, struct rte_eth_dev_info *info)
{
	int result = REAL(rte_eth_dev_info_get)(port, info);
	if (result == 0 && is_ours(port)) {
		if (has("ipv4-offload") || has("picky"))
			info->tx_offload_capa |= RTE_ETH_TX_OFFLOAD_UDP_CKSUM;
		if (has("filters")) {
			info->driver_name = "net_iavf";
			info->rx_offload_capa |= RTE_ETH_RX_OFFLOAD_VLAN_FILTER;
		}
	}
	return result;
}

int rte_eth_dev_configure(uint16_t port, uint16_t rx_queues, uint16_t tx_queues, const struct rte_eth_conf *conf)
{
	if (!is_ours(port))
		return REAL(rte_eth_dev_configure)(port, rx_queues, tx_queues, conf);
	queues = rx_queues;
	filters_vlans = (conf->rxmode.offloads & RTE_ETH_RX_OFFLOAD_VLAN_FILTER) != 0;
	is_configured = true;
	struct rte_eth_conf plain = *conf;
	plain.rxmode.offloads = plain.txmode.offloads = 0;
	return is_running_beneath() ? 0 : REAL(rte_eth_dev_configure)(port, rx_queues, tx_queues, &plain);
}

int rte_eth_rx_queue_setup(uint16_t port, uint16_t queue, uint16_t size, unsigned int socket,
			   const struct rte_eth_rxconf *conf, struct rte_mempool *pool)
{
	if (is_ours(port))
		fprintf(stderr, "the quirky NIC has %u descriptors\n", size);
	return is_ours(port) && is_running_beneath() ? 0 : REAL(rte_eth_rx_queue_setup)(port, queue, size, socket, conf, pool);
}

int rte_eth_tx_queue_setup(uint16_t port, uint16_t queue, uint16_t size, unsigned int socket,
			   const struct rte_eth_txconf *conf)
{
	return is_ours(port) && is_running_beneath() ? 0 : REAL(rte_eth_tx_queue_setup)(port, queue, size, socket, conf);
}

int rte_eth_dev_start(uint16_t port)
{
	if (!is_ours(port))
		return REAL(rte_eth_dev_start)(port);
	if (!is_configured || (has("even-queues") && !rte_is_power_of_2(queues)))
		return -EINVAL;
	is_hung = false;
	if (!is_running_beneath()) {
		int result = REAL(rte_eth_dev_start)(port);
		if (result < 0)
			return result;
		real = rte_eth_fp_ops[port];
		rte_eth_fp_ops[port].rx_pkt_burst = receive;
		rte_eth_fp_ops[port].tx_pkt_burst = transmit;
		rte_eth_fp_ops[port].tx_pkt_prepare = prepare;
		(void)rte_timer_subsystem_init();
		rte_timer_init(&watchdog);
		return rte_timer_reset(&watchdog, rte_get_timer_hz() / 10, PERIODICAL, rte_lcore_id(), check_health, NULL);
	}
	return 0;
}

int rte_eth_dev_callback_register(uint16_t port, enum rte_eth_event_type event, rte_eth_dev_cb_fn callback,
				  void *argument)
{
	if (is_ours(port))
		callbacks[event] = callback;
	return REAL(rte_eth_dev_callback_register)(port, event, callback, argument);
}

int rte_eth_dev_reset(uint16_t port)
{
	static unsigned int resets;
	int event_pipe[2];
	if (!is_ours(port) || ++resets == 1 || pipe(event_pipe) < 0)
		return -EAGAIN;
	group_count = 0;
	for (size_t vlan = 0; vlan < RTE_DIM(vlans); vlan++)
		vlans[vlan] = false;
	is_configured = false;
	return 0;
}

int rte_eth_dev_set_mc_addr_list(uint16_t port, struct rte_ether_addr *list, uint32_t count)
{
	if (!is_ours(port) || count > MAX_GROUPS)
		return -ENOTSUP;
	memcpy(groups, list, count * sizeof(*list));
	group_count = count;
	return 0;
}

int rte_eth_dev_vlan_filter(uint16_t port, uint16_t vlan, int is_on)
{
	if (!is_ours(port) || !filters_vlans)
		return -ENOSYS;
	vlans[vlan] = is_on != 0;
	return 0;
}

/* Finds, configures and watches DPDK's ports, for Rust. ffi.rs declares these functions. */
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_memory.h>
#include <rte_timer.h>

struct lg_capabilities {
	const char *driver;
	uint16_t max_queues;
	uint16_t max_mtu;
	bool finishes_checksums;
};

struct lg_settings {
	uint16_t queues;
	/* In: the size wanted. Out: the size of the receive rings. */
	uint16_t ring_size;
	/* 0 leaves the device's own. */
	uint16_t mtu;
	bool is_bond;
	bool verifies_checksums;
	bool finishes_checksums;
	bool filters_vlans;
};

enum { EVENT_RESET = 1, EVENT_LOST = 2 };

static atomic_uint events[RTE_MAX_ETHPORTS];

int lg_errno(void)
{
	return rte_errno;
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

/* The port of the device with this name, or -ENODEV, or -ENOTUNIQ if it has several. Most drivers give a port the name
 * of its device, but mlx4, MANA and mlx5 in a LAG do not. */
int lg_port_find(const char *name)
{
	uint16_t named;
	if (rte_eth_dev_get_port_by_name(name, &named) == 0)
		return named;

	int found = -ENODEV;
	for (uint16_t port = 0; port < RTE_MAX_ETHPORTS; port++) {
		struct rte_eth_dev_info info;
		if (rte_eth_dev_is_valid_port(port) && rte_eth_dev_info_get(port, &info) == 0 && info.device != NULL &&
		    (*info.dev_flags & RTE_ETH_DEV_REPRESENTOR) == 0 && strcmp(rte_dev_name(info.device), name) == 0)
			found = found == -ENODEV ? port : -ENOTUNIQ;
	}
	return found;
}

int lg_port_describe(uint16_t port, bool is_bond, struct lg_capabilities *capabilities)
{
	/* A bond gets its members, and with them its limits, only when it is first configured. */
	const struct rte_eth_conf plain = {0};
	int result = is_bond ? rte_eth_dev_configure(port, 1, 1, &plain) : 0;
	struct rte_eth_dev_info info;
	if (result < 0 || (result = rte_eth_dev_info_get(port, &info)) < 0)
		return result;

	*capabilities = (struct lg_capabilities){
		.driver = info.driver_name != NULL ? info.driver_name : "",
		.max_queues = (uint16_t)RTE_MIN(info.max_rx_queues, info.max_tx_queues),
		.max_mtu = info.max_mtu,
		.finishes_checksums = (info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_UDP_CKSUM) != 0,
	};
	return 0;
}

static struct rte_eth_conf conf_of(const struct lg_settings *settings, const struct rte_eth_dev_info *info)
{
	struct rte_eth_conf conf = {0};
	uint64_t wanted = (settings->verifies_checksums ? RTE_ETH_RX_OFFLOAD_CHECKSUM : 0) |
			  (settings->filters_vlans ? RTE_ETH_RX_OFFLOAD_VLAN_FILTER : 0);
	conf.rxmode.offloads = wanted & info->rx_offload_capa;
	conf.txmode.offloads = settings->finishes_checksums ? RTE_ETH_TX_OFFLOAD_UDP_CKSUM : 0;
	/* A bond's members refuse an MTU until the bond has started, which passes this one on to them. */
	if (settings->is_bond && settings->mtu > RTE_ETHER_MTU)
		conf.rxmode.mtu = settings->mtu;
	conf.intr_conf.rmv = (*info->dev_flags & RTE_ETH_DEV_INTR_RMV) != 0;
	/* RSS must hash UDP and TCP ports too, because peers behind one NAT address differ only in those. */
	uint64_t hashed = info->flow_type_rss_offloads & (RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP | RTE_ETH_RSS_TCP);
	if (settings->queues > 1 && hashed != 0) {
		conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
		conf.rx_adv_conf.rss_conf.rss_hf = hashed;
	}
	return conf;
}

/* Makes a stopped port ready to start. `step` tells what has failed, worded to follow "DPDK cannot". */
int lg_port_configure(uint16_t port, struct rte_mempool *pool, struct lg_settings *settings, const char **step)
{
	struct rte_eth_dev_info info;
	*step = "configure";
	int result = rte_eth_dev_info_get(port, &info);
	if (result < 0)
		return result;
	const struct rte_eth_conf conf = conf_of(settings, &info);
	if ((result = rte_eth_dev_configure(port, settings->queues, settings->queues, &conf)) < 0)
		return result;

	*step = "set the MTU of";
	if (!settings->is_bond && settings->mtu > RTE_ETHER_MTU && (result = rte_eth_dev_set_mtu(port, settings->mtu)) < 0)
		return result;

	uint16_t tx_size = settings->ring_size;
	unsigned int socket = (unsigned int)rte_eth_dev_socket_id(port);
	*step = "set up the queues of";
	if ((result = rte_eth_dev_adjust_nb_rx_tx_desc(port, &settings->ring_size, &tx_size)) < 0)
		return result;
	for (uint16_t queue = 0; queue < settings->queues; queue++) {
		if ((result = rte_eth_rx_queue_setup(port, queue, settings->ring_size, socket, NULL, pool)) < 0 ||
		    (result = rte_eth_tx_queue_setup(port, queue, tx_size, socket, NULL)) < 0)
			return result;
	}
	return 0;
}

/* DPDK calls this on a thread of its own, or from a timer. */
static int note_event(uint16_t port, enum rte_eth_event_type event, void *argument, void *details)
{
	(void)argument;
	(void)details;
	atomic_fetch_or(&events[port], event == RTE_ETH_EVENT_INTR_RESET ? EVENT_RESET : EVENT_LOST);
	return 0;
}

int lg_port_watch(uint16_t port)
{
	const enum rte_eth_event_type watched[] = {RTE_ETH_EVENT_INTR_RESET, RTE_ETH_EVENT_INTR_RMV,
						   RTE_ETH_EVENT_RECOVERY_FAILED};
	int result = 0;
	for (size_t at = 0; at < RTE_DIM(watched) && result == 0; at++)
		result = rte_eth_dev_callback_register(port, watched[at], note_event, NULL);
	return result;
}

unsigned int lg_take_events(uint16_t port)
{
	return atomic_exchange(&events[port], 0);
}

/* ENA's watchdog is a timer of the lcore that has started the port. */
void lg_run_timers(void)
{
	if (rte_lcore_id() != LCORE_ID_ANY)
		(void)rte_timer_manage();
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

/* In Mbit/s, or 0 if the driver cannot tell. */
uint32_t lg_link_speed(uint16_t port)
{
	struct rte_eth_link link;
	bool is_known = rte_eth_link_get_nowait(port, &link) == 0 && link.link_speed != RTE_ETH_SPEED_NUM_UNKNOWN;
	return is_known ? link.link_speed : 0;
}

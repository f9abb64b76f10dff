//! Rust declarations for the shim, which is the C files of this folder, and for the DPDK functions that need no shim.
//! Keep them in step with the C.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::NonNull;

#[repr(C)]
pub struct Mempool([u8; 0]);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ShimFrame {
    pub buffer: NonNull<u8>,
    pub capacity: u16,
    pub start: u16,
    pub end: u16,
    pub offloaded: bool,
}

#[repr(C)]
pub struct Capabilities {
    pub driver: *const c_char,
    pub max_queues: u16,
    pub max_mtu: u16,
    pub finishes_checksums: bool,
}

#[repr(C)]
pub struct Settings {
    pub queues: u16,
    pub ring_size: u16,
    pub mtu: u16,
    pub is_bond: bool,
    pub verifies_checksums: bool,
    pub finishes_checksums: bool,
    pub filters_vlans: bool,
}

pub const EVENT_RESET: c_uint = 1;
pub const EVENT_LOST: c_uint = 2;
const LOG_CRITICAL: u32 = 3;
const LOG_ERROR: u32 = 4;

const _: () = assert!(lanegate_packet::BURST == 64, "packets.c has the same number");

unsafe extern "C" {
    pub safe fn lg_errno() -> c_int;
    pub fn lg_pool_create(count: u32, data_len: u16, socket: c_int) -> *mut Mempool;
    pub fn lg_next_memory_file(above: c_int) -> c_int;
    pub fn lg_port_find(name: *const c_char) -> c_int;
    pub fn lg_port_describe(port: u16, is_bond: bool, capabilities: &mut Capabilities) -> c_int;
    pub fn lg_port_configure(
        port: u16,
        pool: *mut Mempool,
        settings: &mut Settings,
        step: &mut *const c_char,
    ) -> c_int;
    pub fn lg_port_watch(port: u16) -> c_int;
    pub fn lg_take_events(port: u16) -> c_uint;
    pub fn lg_run_timers();
    pub safe fn lg_before_unmapping(waiter: extern "C" fn());
    pub fn lg_link_speed(port: u16) -> u32;
    pub fn lg_accepts_checksum_offload(port: u16, pool: *mut Mempool) -> bool;
    pub fn lg_receive(
        port: u16,
        queue: u16,
        pool: *const Mempool,
        frames: *mut ShimFrame,
        unusable: &mut u16,
    ) -> u16;
    pub fn lg_rx_backlog_exceeds(port: u16, queue: u16, count: u16) -> bool;
    pub fn lg_missed(port: u16) -> u64;
    pub fn lg_send_errors(port: u16) -> u64;
    pub fn lg_is_link_down(port: u16) -> bool;
    pub fn lg_send(port: u16, queue: u16, frames: *mut ShimFrame, count: u16, is_rejected: &mut bool) -> u16;
    pub fn lg_send_lacp(port: u16, queue: u16);
    pub fn lg_allocate(pool: *mut Mempool, frame: *mut ShimFrame) -> bool;
    pub fn lg_free(buffers: *const NonNull<u8>, count: usize);

    pub fn rte_eal_init(count: c_int, arguments: *mut *mut c_char) -> c_int;
    pub fn rte_eal_alarm_set(
        micros: u64,
        callback: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    ) -> c_int;
    pub fn rte_thread_register() -> c_int;
    fn rte_log_set_level_pattern(pattern: *const c_char, level: u32) -> c_int;
    pub fn rte_eth_macaddr_get(port: u16, mac: &mut [u16; 3]) -> c_int;
    pub fn rte_eth_allmulticast_enable(port: u16) -> c_int;
    pub fn rte_eth_dev_set_mc_addr_list(port: u16, groups: *mut [u16; 3], count: u32) -> c_int;
    pub fn rte_eth_dev_vlan_filter(port: u16, vlan: u16, is_on: c_int) -> c_int;
    pub fn rte_eth_dev_start(port: u16) -> c_int;
    pub fn rte_eth_dev_reset(port: u16) -> c_int;
    pub fn rte_eth_dev_socket_id(port: u16) -> c_int;
    pub fn rte_eth_dev_stop(port: u16) -> c_int;
    pub fn rte_eth_dev_close(port: u16) -> c_int;
}

pub fn set_memif_quiet(is_quiet: bool) {
    // SAFETY: the pattern is NUL-terminated, and DPDK's log types exist from when its libraries are loaded.
    unsafe {
        rte_log_set_level_pattern(c"pmd.net.memif".as_ptr(), if is_quiet { LOG_CRITICAL } else { LOG_ERROR })
    };
}

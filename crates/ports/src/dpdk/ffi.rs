//! Rust declarations for `shim.c`, and for the few DPDK functions that need no shim. Keep them in step with the C.

use std::ffi::{c_char, c_int};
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
pub struct ShimDevice {
    pub mac: [u8; 6],
    pub finishes_checksums: bool,
    pub queues: u16,
    pub ring_size: u16,
    pub step: *const c_char,
}

const _: () = assert!(lanegate_packet::BURST == 64, "shim.c has the same number");

unsafe extern "C" {
    pub safe fn lg_errno() -> c_int;
    pub fn lg_pool_create(count: u32, data_len: u16, socket: c_int) -> *mut Mempool;
    pub fn lg_next_memory_file(above: c_int) -> c_int;
    pub fn lg_port_start(port: u16, pool: *mut Mempool, mtu: u16, device: &mut ShimDevice) -> c_int;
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
    pub fn lg_send(
        port: u16,
        queue: u16,
        frames: *const ShimFrame,
        count: u16,
        is_rejected: &mut bool,
    ) -> u16;
    pub fn lg_send_lacp(port: u16, queue: u16);
    pub fn lg_allocate(pool: *mut Mempool, frame: *mut ShimFrame) -> bool;
    pub fn lg_free(buffers: *const NonNull<u8>, count: usize);

    pub fn rte_eal_init(count: c_int, arguments: *mut *mut c_char) -> c_int;
    pub fn rte_thread_register() -> c_int;
    pub fn rte_eth_dev_get_port_by_name(name: *const c_char, port: &mut u16) -> c_int;
    pub fn rte_eth_dev_socket_id(port: u16) -> c_int;
    pub fn rte_eth_dev_stop(port: u16) -> c_int;
    pub fn rte_eth_dev_close(port: u16) -> c_int;
}

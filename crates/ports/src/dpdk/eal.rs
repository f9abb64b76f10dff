//! Starts DPDK's Environment Abstraction Layer (EAL), and finds the ports of the devices.

use std::ffi::{CString, c_char};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Errno;
use rustix::thread::{sched_getaffinity, sched_setaffinity};

use super::{DpdkError, ffi, last_error};

/// The calling thread becomes DPDK's main lcore, which counts as being on `cpu`.
pub fn start(mut arguments: Vec<String>, cpu: usize) -> Result<(), DpdkError> {
    static STARTED: AtomicBool = AtomicBool::new(false);
    let shown = arguments.join(" ");
    let failure = |cause: io::Error| DpdkError::Start { arguments: shown.clone(), cause };
    if STARTED.swap(true, Ordering::Relaxed) {
        return Err(failure(io::ErrorKind::AlreadyExists.into()));
    }
    // Give DPDK one lcore, or it starts a thread for each CPU. It also pins this thread, which is undone below.
    let affinity = sched_getaffinity(None).map_err(|errno| failure(errno.into()))?;
    arguments.splice(..0, ["lanegate".into(), format!("--lcores=0@{cpu}")]);
    // DPDK may keep pointers to the arguments, so they are never freed.
    let pointers = arguments.into_iter().map(|argument| CString::new(argument).map(CString::into_raw));
    let mut pointers: Vec<*mut c_char> =
        pointers.collect::<Result<_, _>>().map_err(|error| failure(error.into()))?;
    let count = pointers.len() as i32;
    pointers.push(std::ptr::null_mut());
    // SAFETY: `STARTED` makes this the only call. It gets `count` NUL-terminated strings, which are never freed.
    if unsafe { ffi::rte_eal_init(count, pointers.leak().as_mut_ptr()) } < 0 {
        return Err(failure(last_error()));
    }
    sched_setaffinity(None, &affinity).map_err(|errno| failure(errno.into()))
}

/// Fails with `NOTUNIQ` if the device has several ports.
///
/// # Safety
/// DPDK has started.
pub unsafe fn find_port(device: &str) -> Result<u16, Errno> {
    let name = CString::new(device).map_err(|_| Errno::NODEV)?;
    // SAFETY: DPDK has started, and `name` is NUL-terminated.
    let found = unsafe { ffi::lg_port_find(name.as_ptr()) };
    u16::try_from(found).map_err(|_| Errno::from_raw_os_error(-found))
}

//! Works around a bug in DPDK's memif driver: on connecting, a zero-copy port closes the descriptors of DPDK's memory
//! files, which it does not own. The next such port would send its server whatever files have those numbers by then,
//! and close them too. So these ports connect one at a time, and the descriptors are restored after each answer.

use std::ffi::c_void;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::setup::Setup;
use super::{DpdkError, ffi};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Starts the port, and waits until its server has accepted it. The server may start meanwhile. It refuses clients
/// until its own port has started, so a refusal is followed by another attempt.
///
/// # Safety
/// The port is stopped, no other thread of ours knows it, and the descriptors of DPDK's memory are open.
pub unsafe fn start(setup: &mut Setup) -> Result<(), DpdkError> {
    let (device, deadline) = (setup.device.clone(), Instant::now() + CONNECT_TIMEOUT);
    let failure = |step: &str, cause| DpdkError::Device { device: device.clone(), step: step.into(), cause };
    let wait = |is_done: &dyn Fn() -> bool, pause: Duration, fault: &str, cure: &str| {
        if poll_until(deadline, pause, is_done) {
            return Ok(());
        }
        let cause = format!("{fault} within {} s; {cure}", CONNECT_TIMEOUT.as_secs());
        Err(failure("connect", io::Error::other(cause)))
    };
    // SAFETY: the caller guarantees the state of the port and of the descriptors. A failed start leaves it stopped.
    // The port is stopped again only after the interrupt thread has finished disconnecting it.
    unsafe {
        let files = MemoryFiles::duplicate().map_err(|cause| failure("share its memory with", cause))?;
        setup.configure()?;
        let is_up = || !ffi::lg_is_link_down(setup.id);
        loop {
            ffi::set_memif_quiet(true);
            wait(&|| setup.start().is_ok(), RETRY_INTERVAL, "no server has listened", "start that first")?;
            ffi::set_memif_quiet(false);
            // The driver closes the descriptors on acceptance and on refusal. Only the link's state tells which it was.
            let is_answered = || is_up() || (!files.are_open() && Instant::now() < deadline);
            let (fault, cure) =
                ("its server has not accepted it", "check that both have the same id and secret");
            wait(&is_answered, POLL_INTERVAL, fault, cure)?;
            await_interrupt_thread()
                .and_then(|()| files.restore())
                .map_err(|cause| failure("connect", cause))?;
            if is_up() {
                return Ok(());
            }
            tracing::debug!("the server of {device} has refused it");
            ffi::rte_eth_dev_stop(setup.id);
            std::thread::sleep(RETRY_INTERVAL);
        }
    }
}

/// Returns whether `is_done` has become true in time.
fn poll_until(deadline: Instant, pause: Duration, is_done: &dyn Fn() -> bool) -> bool {
    while !is_done() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(pause);
    }
    true
}

/// Waits until DPDK's interrupt thread has returned from the handler that it is in. That thread also runs the alarms.
///
/// # Safety
/// DPDK has started.
unsafe fn await_interrupt_thread() -> io::Result<()> {
    static HAS_RUNG: AtomicBool = AtomicBool::new(false);
    extern "C" fn ring(_: *mut c_void) {
        HAS_RUNG.store(true, Ordering::Release);
    }
    // SAFETY: the caller guarantees that DPDK has started, and `ring` does not use its argument.
    let is_set = unsafe { ffi::rte_eal_alarm_set(1, ring, std::ptr::null_mut()) } == 0;
    let has_rung = || HAS_RUNG.swap(false, Ordering::Acquire);
    match is_set && poll_until(Instant::now() + CONNECT_TIMEOUT, POLL_INTERVAL, &has_rung) {
        true => Ok(()),
        false => Err(io::Error::other("DPDK's interrupt thread does not answer")),
    }
}

/// The descriptor numbers that DPDK has for its memory files, each with our duplicate of the file.
struct MemoryFiles(Vec<(RawFd, OwnedFd)>);

impl MemoryFiles {
    /// # Safety
    /// DPDK has started, and the descriptors of its memory are open.
    unsafe fn duplicate() -> io::Result<Self> {
        // SAFETY: the caller guarantees that DPDK has started, so its memory lists can be walked.
        let next = |above: &RawFd| Some(unsafe { ffi::lg_next_memory_file(*above) }).filter(|it| *it >= 0);
        // SAFETY: `number` is a descriptor of DPDK's memory, and the caller guarantees that those are open.
        let copy =
            |number: RawFd| Ok((number, unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned()?));
        std::iter::successors(next(&-1), next).map(copy).collect::<io::Result<_>>().map(Self)
    }

    fn are_open(&self) -> bool {
        self.0.iter().all(|(number, copy)| is_same_file(*number, copy))
    }

    fn restore(&self) -> io::Result<()> {
        self.0.iter().try_for_each(|(number, copy)| restore(*number, copy))
    }
}

fn is_same_file(number: RawFd, copy: &OwnedFd) -> bool {
    let identity = |number: RawFd| {
        rustix::fs::stat(format!("/proc/self/fd/{number}")).map(|file| (file.st_dev, file.st_ino))
    };
    identity(number).is_ok_and(|file| identity(copy.as_raw_fd()) == Ok(file))
}

/// Reopens descriptor `number` as `copy`. It avoids `dup2`, which would close a file that has taken the number since.
fn restore(number: RawFd, copy: &OwnedFd) -> io::Result<()> {
    let lowest_free = rustix::io::fcntl_dupfd_cloexec(copy, number)?;
    if lowest_free.as_raw_fd() == number {
        let _owned_by_dpdk = lowest_free.into_raw_fd();
        return Ok(());
    }
    // A driver without the bug has left the same file open there.
    if is_same_file(number, copy) {
        return Ok(());
    }
    Err(io::Error::other("another port connected at the same moment; start again"))
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    #[test]
    fn a_number_gets_its_file_back_unless_another_file_has_it() {
        let [ours, other] = ["/dev/null", "/dev/zero"].map(|path| OwnedFd::from(File::open(path).unwrap()));
        // Far above the descriptors that concurrent tests open.
        let number = 900;
        restore(number, &ours).unwrap();
        restore(number, &ours).unwrap();
        assert!(restore(number, &other).is_err());
        assert_eq!(std::fs::read_link("/proc/self/fd/900").unwrap().to_str(), Some("/dev/null"));
    }
}

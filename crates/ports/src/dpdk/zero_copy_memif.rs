//! On connecting, a zero-copy memif port closes the descriptors of DPDK's memory, which are not its own. The next
//! such port would send its server whatever has those numbers by then, and close that too. So these ports
//! connect one at a time, and the descriptors are put back after each.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use super::{Started, ffi};

const PATIENCE: Duration = Duration::from_secs(10);

/// The numbers by which DPDK knows them, each with our copy.
pub struct MemoryFiles(Vec<(RawFd, OwnedFd)>);

impl MemoryFiles {
    /// # Safety
    /// DPDK has started, and the descriptors of its memory are open.
    pub unsafe fn keep() -> io::Result<Self> {
        // SAFETY: the caller's promise.
        let next = |above: &RawFd| Some(unsafe { ffi::lg_next_memory_file(*above) }).filter(|it| *it >= 0);
        // SAFETY: the caller's promise.
        let copy =
            |number: RawFd| Ok((number, unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned()?));
        std::iter::successors(next(&-1), next).map(copy).collect::<io::Result<_>>().map(Self)
    }

    pub fn restore_once_connected(self, port: &Started) -> io::Result<()> {
        let deadline = Instant::now() + PATIENCE;
        // SAFETY: the port is started, and no other thread of ours knows it yet.
        while unsafe { ffi::lg_is_link_down(port.id) } {
            if Instant::now() > deadline {
                let seconds = PATIENCE.as_secs();
                return Err(io::Error::other(format!(
                    "its server has not accepted it within {seconds} s; check that both have the same id and secret"
                )));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        self.0.iter().try_for_each(|(number, copy)| restore(*number, copy))
    }
}

/// Not by `dup2`, which would close whatever has taken the number meanwhile.
fn restore(number: RawFd, copy: &OwnedFd) -> io::Result<()> {
    let lowest_free = rustix::io::fcntl_dupfd_cloexec(copy, number)?;
    if lowest_free.as_raw_fd() == number {
        let _owned_by_dpdk = lowest_free.into_raw_fd();
        return Ok(());
    }
    // A driver without the fault has left it open.
    let identity = |number: RawFd| {
        rustix::fs::stat(format!("/proc/self/fd/{number}")).map(|file| (file.st_dev, file.st_ino))
    };
    if identity(number)? == identity(copy.as_raw_fd())? {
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
        // Far above what other tests open meanwhile.
        let number = 900;
        restore(number, &ours).unwrap();
        restore(number, &ours).unwrap();
        assert!(restore(number, &other).is_err());
        assert_eq!(std::fs::read_link("/proc/self/fd/900").unwrap().to_str(), Some("/dev/null"));
    }
}

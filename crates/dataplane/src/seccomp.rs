//! The system calls that the packet process may make once it runs. It can open no file, start no program and
//! make no memory executable. Any other call fails as if the kernel lacked it.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::c_long;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

#[rustfmt::skip]
const ALWAYS: &[c_long] = {
    use libc::*;
    &[
        // I/O on descriptors that the process already has.
        SYS_read, SYS_write, SYS_writev, SYS_close, SYS_fcntl, SYS_ppoll, SYS_eventfd2,
        SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2,
        SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg, SYS_sendto, SYS_sendmsg, SYS_sendmmsg,
        SYS_accept4, SYS_connect, SYS_getsockopt, SYS_setsockopt,
        // Memory.
        SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise,
        // Threads, time and signals.
        SYS_futex, SYS_sched_yield, SYS_sched_getaffinity, SYS_set_robust_list, SYS_rseq, SYS_gettid, SYS_getpid,
        SYS_clock_gettime, SYS_clock_nanosleep, SYS_nanosleep, SYS_getrandom,
        SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall,
        SYS_exit, SYS_exit_group,
        #[cfg(target_arch = "x86_64")] SYS_poll,
        #[cfg(target_arch = "x86_64")] SYS_epoll_wait,
    ]
};

/// DPDK's drivers talk to their devices, start threads and accept connections while packets flow. DPDK aborts, or
/// abandons a device, if one of these calls fails.
#[rustfmt::skip]
const WITH_DPDK: &[c_long] = {
    use libc::*;
    &[
        SYS_ioctl, SYS_readv, SYS_pread64, SYS_pwrite64, SYS_lseek, SYS_fstat, SYS_flock, SYS_socket, SYS_accept,
        SYS_memfd_create, SYS_ftruncate, SYS_fallocate, SYS_timerfd_settime, SYS_get_mempolicy, SYS_set_mempolicy,
        SYS_sched_setaffinity, SYS_gettimeofday,
        // DPDK's interrupt thread starts afresh whenever a descriptor comes or goes.
        #[cfg(target_arch = "x86_64")] SYS_epoll_create,
        // After a reset, iavf makes a new pipe to its event thread.
        SYS_pipe2, #[cfg(target_arch = "x86_64")] SYS_pipe,
        // glibc implements `fstat` with this call.
        SYS_newfstatat,
    ]
};

/// Calls that need a certain argument: the call, the argument's position, a mask, and the masked value.
fn conditional() -> [(c_long, u8, u64, u64); 8] {
    let (all, executable, thread) = (u64::from(u32::MAX), libc::PROT_EXEC as u64, libc::CLONE_THREAD as u64);
    [
        (libc::SYS_mmap, 2, executable, 0),
        (libc::SYS_mprotect, 2, executable, 0),
        (libc::SYS_clone, 0, thread, thread),
        (libc::SYS_ioctl, 1, all, libc::FIONBIO as _),
        (libc::SYS_prctl, 0, all, libc::PR_SET_NAME as u64),
        // These may target only this process, as others may share its user. `WITH_DPDK` lifts that for the last one.
        (libc::SYS_tgkill, 0, all, std::process::id().into()),
        (libc::SYS_prlimit64, 0, all, 0),
        (libc::SYS_sched_setaffinity, 0, all, 0),
    ]
}

fn program(has_dpdk: bool) -> Result<BpfProgram> {
    let mut rules = BTreeMap::new();
    for (call, position, mask, value) in conditional() {
        let condition =
            SeccompCondition::new(position, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(mask), value)?;
        rules.insert(call, vec![SeccompRule::new(vec![condition])?]);
    }
    rules.extend(ALWAYS.iter().chain(WITH_DPDK.iter().filter(|_| has_dpdk)).map(|call| (*call, Vec::new())));
    let refusal = SeccompAction::Errno(libc::ENOSYS as u32);
    Ok(SeccompFilter::new(rules, refusal, SeccompAction::Allow, std::env::consts::ARCH.try_into()?)?
        .try_into()?)
}

pub fn install(has_dpdk: bool) -> Result<()> {
    Ok(seccompiler::apply_filter_all_threads(&program(has_dpdk)?)?)
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[test]
    fn a_confined_thread_can_start_threads_but_open_and_run_nothing() {
        let is_refused = |outcome: io::Result<()>| outcome.unwrap_err().raw_os_error() == Some(libc::ENOSYS);
        for has_dpdk in [false, true] {
            let confined = move || {
                seccompiler::apply_filter(&program(has_dpdk).unwrap()).unwrap();
                assert_eq!(std::thread::spawn(|| vec![1u8; 1 << 20].len()).join().unwrap(), 1 << 20);
                assert!(is_refused(std::fs::File::open("/dev/null").map(drop)));
                assert!(is_refused(std::process::Command::new("true").status().map(drop)));
                assert!(is_refused(
                    rustix::process::test_kill_process(rustix::process::getpid()).map_err(Into::into)
                ));
                assert_eq!(std::os::unix::net::UnixDatagram::unbound().is_ok(), has_dpdk);
            };
            std::thread::spawn(confined).join().unwrap();
        }
    }
}

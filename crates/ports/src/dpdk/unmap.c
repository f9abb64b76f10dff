/* When a memif's peer leaves, DPDK's interrupt thread marks the port as disconnected and unmaps its rings at once,
 * though another thread may be in the middle of a burst. The driver offers no callback in between. So this takes the
 * place of the C library's munmap, and lets those bursts end first. */
#include <stdatomic.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <rte_interrupts.h>

typedef void (*lg_waiter)(void);

static _Atomic(lg_waiter) await_bursts;

/* Call this once DPDK has started. */
void lg_before_unmapping(lg_waiter waiter)
{
	atomic_store(&await_bursts, waiter);
}

int munmap(void *address, size_t len)
{
	lg_waiter waiter = atomic_load(&await_bursts);
	if (waiter != NULL && rte_thread_is_intr())
		waiter();
	return (int)syscall(SYS_munmap, address, len);
}

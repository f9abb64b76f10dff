//! Loom's counterpart of [`crate::sync`].
//!
//! Loom treats `SeqCst` loads and stores almost as acquire and release, and so would report a load that overtakes a
//! store, which no CPU allows between two such accesses. It does model fences. These atomics therefore put a fence
//! between a `SeqCst` store and the thread's next `SeqCst` load, as Arm orders `stlr` before `ldar`. The fence also
//! orders any weaker accesses around it, so the model can miss a fault there.

use std::cell::Cell;
use std::sync::atomic::Ordering::{self, SeqCst};

use loom::sync::atomic;
pub use loom::sync::atomic::AtomicU32;
pub use loom::sync::{Mutex, MutexGuard};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

loom::thread_local! {
    static HAS_UNFENCED_STORE: Cell<bool> = Cell::new(false);
}

fn before_load(order: Ordering) {
    if order == SeqCst && HAS_UNFENCED_STORE.with(Cell::take) {
        atomic::fence(SeqCst);
    }
}

fn after_store(order: Ordering) {
    if order == SeqCst {
        HAS_UNFENCED_STORE.with(|it| it.set(true));
    }
}

macro_rules! atomics {
    ($($name:ident($value:ty)),*) => {$(
        #[derive(Default)]
        pub struct $name(atomic::$name);

        impl $name {
            pub fn load(&self, order: Ordering) -> $value {
                before_load(order);
                self.0.load(order)
            }

            pub fn store(&self, value: $value, order: Ordering) {
                self.0.store(value, order);
                after_store(order);
            }

            pub fn swap(&self, value: $value, order: Ordering) -> $value {
                before_load(order);
                let earlier = self.0.swap(value, order);
                after_store(order);
                earlier
            }

            pub fn compare_exchange(
                &self,
                expected: $value,
                value: $value,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$value, $value> {
                before_load(failure);
                self.0.compare_exchange(expected, value, success, failure).inspect(|_| after_store(success))
            }

            pub fn fetch_update(
                &self,
                success: Ordering,
                failure: Ordering,
                change: impl FnMut($value) -> Option<$value>,
            ) -> Result<$value, $value> {
                before_load(failure);
                self.0.fetch_update(success, failure, change).inspect(|_| after_store(success))
            }
        }
    )*};
}

atomics!(AtomicBool(bool), AtomicU64(u64));

impl AtomicU64 {
    pub fn fetch_add(&self, amount: u64, order: Ordering) -> u64 {
        before_load(order);
        let earlier = self.0.fetch_add(amount, order);
        after_store(order);
        earlier
    }
}

//! Tables that reserve far more memory than they are likely to use.

use allocator_api2::alloc::System;

/// Not for keys. It bypasses the program's allocator, which wipes what is freed and so would touch every page.
pub type Reserved<T> = allocator_api2::vec::Vec<T, System>;

/// Slot 0 is taken, and there is room for `capacity` more.
pub fn reserve<T: Default>(capacity: usize) -> Reserved<T> {
    let mut table = Reserved::with_capacity_in(capacity + 1, System);
    table.push(T::default());
    table
}

//! Vectors that reserve address space for their largest size at once, and take memory only as they fill.

use allocator_api2::alloc::System;

/// This vector bypasses the global allocator, which wipes freed memory and so would touch every page. Store no secrets.
pub type Reserved<T> = allocator_api2::vec::Vec<T, System>;

/// A vector with a placeholder at index 0, which stands for "none", and room for `capacity` entries more.
pub fn reserve<T: Default>(capacity: usize) -> Reserved<T> {
    let mut table = Reserved::with_capacity_in(capacity + 1, System);
    table.push(T::default());
    table
}

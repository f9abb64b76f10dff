//! The C library's allocator.

/// Makes large blocks go back to the kernel when they are freed. By default glibc stops doing so after the
/// first, and the memory that loading many peers needs for a moment would stay in use.
pub fn return_large_blocks() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes its arguments by value, and may be called at any time.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}

//! ChaCha20-Poly1305 of Intel's ipsec-mb 1.x, for the benchmark. It is loaded at run time, so building does not need it.

use std::ffi::c_void;
use std::ptr::{NonNull, null, null_mut};

use libloading::Library;

/// Values of the enumerations in `intel-ipsec-mb.h`.
const CIPHER_CHACHA20_POLY1305: u32 = 19;
const AUTH_CHACHA20_POLY1305: u32 = 29;
const COMPLETED: u32 = 3;
/// Each is a direction and the order of cipher and MAC that goes with it.
const SEAL: [u32; 2] = [1, 1];
const OPEN: [u32; 2] = [2, 2];

type JobFunction = unsafe extern "C" fn(*mut Manager) -> *mut Job;

/// The start of `IMB_MGR`.
#[repr(C)]
struct Manager {
    _state: [u64; 8],
    get_next_job: JobFunction,
    _submit_job: JobFunction,
    submit_job_nocheck: JobFunction,
}

/// The start of `IMB_JOB`.
#[repr(C)]
struct Job {
    keys: [*const u8; 2],
    key_len: u64,
    source: *const u8,
    destination: *mut u8,
    /// Each is an offset and a length.
    to_cipher: [u64; 2],
    to_hash: [u64; 2],
    nonce: *const u8,
    nonce_len: u64,
    tag: *mut u8,
    tag_len: u64,
    associated_data: *const u8,
    associated_len: u64,
    context: *mut c_void,
    status: u32,
    cipher: u32,
    direction: u32,
    hash: u32,
    order: u32,
}

pub struct IpsecMb {
    manager: NonNull<Manager>,
    free: unsafe extern "C" fn(*mut Manager),
    _library: Library,
}

impl IpsecMb {
    /// The library chooses its code for this CPU by itself.
    pub fn load() -> Result<Self, Box<dyn std::error::Error>> {
        // SAFETY: the library's initialisers have no preconditions, and the types here match the header of its ABI
        // version 1. The function pointers are stored with the library, so they do not outlive it.
        unsafe {
            let library = Library::new("libIPSec_MB.so.1")?;
            let allocate = *library.get::<unsafe extern "C" fn(u64) -> *mut Manager>(b"alloc_mb_mgr")?;
            let start = *library.get::<unsafe extern "C" fn(*mut Manager, *mut u32)>(b"init_mb_mgr_auto")?;
            let free = *library.get(b"free_mb_mgr")?;
            let manager = NonNull::new(allocate(0)).expect("there is memory for the library's state");
            let last_error = *library.get::<unsafe extern "C" fn(*mut Manager) -> i32>(b"imb_get_errno")?;
            start(manager.as_ptr(), null_mut());
            if let code @ 1.. = last_error(manager.as_ptr()) {
                return Err(format!("it cannot start on this CPU (error {code})").into());
            }
            Ok(Self { manager, free, _library: library })
        }
    }

    /// Returns the tag that the library has computed.
    fn run(
        &mut self,
        [direction, order]: [u32; 2],
        key: &[u8; 32],
        nonce: &[u8; 12],
        text: &mut [u8],
    ) -> [u8; 16] {
        let (mut tag, whole, text) = ([0; 16], [0, text.len() as u64], text.as_mut_ptr());
        let job = Job {
            keys: [key.as_ptr(); 2],
            key_len: 32,
            source: text,
            destination: text,
            to_cipher: whole,
            to_hash: whole,
            nonce: nonce.as_ptr(),
            nonce_len: 12,
            tag: tag.as_mut_ptr(),
            tag_len: 16,
            associated_data: null(),
            associated_len: 0,
            context: null_mut(),
            status: 0,
            cipher: CIPHER_CHACHA20_POLY1305,
            direction,
            hash: AUTH_CHACHA20_POLY1305,
            order,
        };
        let manager = self.manager.as_ptr();
        // SAFETY: the manager is ours alone, and each buffer has the length that the job gives for it. The library
        // finishes a job of this cipher before it returns, so it keeps no pointer.
        let status = unsafe {
            ((*manager).get_next_job)(manager).write(job);
            ((*manager).submit_job_nocheck)(manager).as_ref().map(|job| job.status)
        };
        assert_eq!(status, Some(COMPLETED), "ipsec-mb has not finished a job");
        tag
    }

    pub fn seal(&mut self, key: &[u8; 32], nonce: &[u8; 12], text: &mut [u8], tag: &mut [u8; 16]) {
        *tag = self.run(SEAL, key, nonce, text);
    }

    /// The library decrypts a forgery too, and leaves the comparison of the tags to its caller.
    pub fn open(&mut self, key: &[u8; 32], nonce: &[u8; 12], text: &mut [u8], tag: &[u8; 16]) -> bool {
        self.run(OPEN, key, nonce, text) == *tag
    }
}

impl Drop for IpsecMb {
    fn drop(&mut self) {
        // SAFETY: the manager is from this library's `alloc_mb_mgr`, and is not used again.
        unsafe { (self.free)(self.manager.as_ptr()) }
    }
}

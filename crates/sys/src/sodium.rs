//! libsodium's ChaCha20-Poly1305, for the benchmark. It is loaded at run time, so building needs no libsodium.

use std::ffi::{c_int, c_ulonglong};
use std::ptr::{null, null_mut};

use libloading::Library;

type Len = c_ulonglong;
type Seal = unsafe extern "C" fn(
    *mut u8,
    *mut u8,
    *mut Len,
    *const u8,
    Len,
    *const u8,
    Len,
    *const u8,
    *const u8,
    *const u8,
) -> c_int;
type Open = unsafe extern "C" fn(
    *mut u8,
    *mut u8,
    *const u8,
    Len,
    *const u8,
    *const u8,
    Len,
    *const u8,
    *const u8,
) -> c_int;

pub struct Sodium {
    seal: Seal,
    open: Open,
    _library: Library,
}

impl Sodium {
    pub fn load() -> Result<Self, libloading::Error> {
        // SAFETY: libsodium is safe to load, the types are those of its headers in both of these ABI
        // versions, and the functions do not outlive the library.
        unsafe {
            let library = Library::new("libsodium.so.26").or_else(|_| Library::new("libsodium.so.23"))?;
            library.get::<unsafe extern "C" fn() -> c_int>(b"sodium_init")?();
            Ok(Self {
                seal: *library.get(b"crypto_aead_chacha20poly1305_ietf_encrypt_detached")?,
                open: *library.get(b"crypto_aead_chacha20poly1305_ietf_decrypt_detached")?,
                _library: library,
            })
        }
    }

    pub fn seal(&self, key: &[u8; 32], nonce: &[u8; 12], text: &mut [u8], tag: &mut [u8; 16]) {
        let (len, text) = (text.len() as Len, text.as_mut_ptr());
        // SAFETY: each buffer has the length that the function expects, and it may work in place.
        unsafe {
            (self.seal)(
                text,
                tag.as_mut_ptr(),
                null_mut(),
                text,
                len,
                null(),
                0,
                null(),
                nonce.as_ptr(),
                key.as_ptr(),
            )
        };
    }

    pub fn open(&self, key: &[u8; 32], nonce: &[u8; 12], text: &mut [u8], tag: &[u8; 16]) -> bool {
        let (len, text) = (text.len() as Len, text.as_mut_ptr());
        // SAFETY: as in `seal`.
        unsafe {
            (self.open)(text, null_mut(), text, len, tag.as_ptr(), null(), 0, nonce.as_ptr(), key.as_ptr())
                == 0
        }
    }
}

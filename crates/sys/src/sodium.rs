//! libsodium's ChaCha20-Poly1305, for the benchmark. It is loaded at run time, so building needs no libsodium.

use std::ffi::{c_int, c_ulonglong};
use std::ptr::{null, null_mut};

use libloading::Library;

type Len = c_ulonglong;
type In = *const u8;
type Out = *mut u8;
/// Takes the ciphertext, the tag, plaintext and associated data with their lengths, an unused pointer, nonce and key.
type Seal = unsafe extern "C" fn(Out, Out, *mut Len, In, Len, In, Len, In, In, In) -> c_int;
/// Takes the plaintext, an unused pointer, ciphertext and length, tag, associated data and length, nonce and key.
type Open = unsafe extern "C" fn(Out, Out, In, Len, In, In, Len, In, In) -> c_int;

pub struct Sodium {
    seal: Seal,
    open: Open,
    _library: Library,
}

impl Sodium {
    pub fn load() -> Result<Self, libloading::Error> {
        // SAFETY: libsodium's initialisers have no preconditions, and the types above match its headers in both ABI
        // versions. The function pointers are stored with the library, so they do not outlive it.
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
        let tag = tag.as_mut_ptr();
        // SAFETY: each buffer has the length that libsodium expects, and libsodium allows in-place operation.
        unsafe {
            (self.seal)(text, tag, null_mut(), text, len, null(), 0, null(), nonce.as_ptr(), key.as_ptr())
        };
    }

    pub fn open(&self, key: &[u8; 32], nonce: &[u8; 12], text: &mut [u8], tag: &[u8; 16]) -> bool {
        let (len, text) = (text.len() as Len, text.as_mut_ptr());
        // SAFETY: each buffer has the length that libsodium expects, and libsodium allows in-place operation.
        unsafe {
            (self.open)(text, null_mut(), text, len, tag.as_ptr(), null(), 0, nonce.as_ptr(), key.as_ptr())
                == 0
        }
    }
}

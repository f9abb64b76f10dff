//! AES-GCM of Intel's ipsec-mb 1.x, in its code for AVX-512 with vector AES. The library is loaded at run time, so
//! neither building nor running Lanegate needs it.

use std::sync::OnceLock;

use libloading::Library;

pub const NONCE_LEN: usize = 12;
pub const TAG_LEN: usize = 16;

/// Room for `struct gcm_key_data`, which has at most 1,280 bytes in any version of ABI 1.
#[repr(C, align(64))]
struct KeyData([u8; 1536]);

/// Room for `struct gcm_context_data`, which has 88 bytes. The library writes it before it reads it.
#[repr(C, align(64))]
struct Scratch([u8; 128]);

type Expand = unsafe extern "C" fn(key: *const u8, expanded: *mut KeyData);
type Crypt = unsafe extern "C" fn(
    key: *const KeyData,
    scratch: *mut Scratch,
    output: *mut u8,
    input: *const u8,
    len: u64,
    nonce: *const u8,
    associated_data: *const u8,
    associated_len: u64,
    tag: *mut u8,
    tag_len: u64,
);

#[derive(Clone, Copy)]
struct Functions {
    expand: Expand,
    encrypt: Crypt,
    decrypt: Crypt,
}

pub struct VectorAesGcm {
    /// For keys of 128 bits, and of 256.
    functions: [Functions; 2],
    _library: Library,
}

/// An expanded key. It is on the heap, which the program's allocator wipes.
pub struct Key {
    data: Box<KeyData>,
    functions: Functions,
}

#[cfg(target_arch = "x86_64")]
fn cpu_is_able() -> bool {
    use std::arch::is_x86_feature_detected as has;
    let has_avx512 =
        has!("avx512f") && has!("avx512dq") && has!("avx512cd") && has!("avx512bw") && has!("avx512vl");
    has_avx512 && has!("aes") && has!("pclmulqdq") && has!("vaes") && has!("vpclmulqdq") && has!("bmi2")
}

#[cfg(not(target_arch = "x86_64"))]
fn cpu_is_able() -> bool {
    false
}

impl VectorAesGcm {
    /// The first call opens the library's file, which then stays loaded. The error says why it cannot be used.
    pub fn get() -> Result<&'static Self, &'static str> {
        static LOADED: OnceLock<Result<VectorAesGcm, String>> = OnceLock::new();
        let load = || match cpu_is_able() {
            true => Self::load().map_err(|error| error.to_string()),
            false => Err("this CPU lacks AVX-512 with vector AES".into()),
        };
        LOADED.get_or_init(load).as_ref().map_err(String::as_str)
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: the library's initialisers have no preconditions, and the types here match the header of its ABI
        // version 1. The result goes into a static, so no function pointer outlives the library.
        unsafe {
            let library = Library::new("libIPSec_MB.so.1")?;
            let functions = |bits: u32| -> Result<_, libloading::Error> {
                let name = |step: &str| format!("aes_gcm_{step}_{bits}_vaes_avx512");
                Ok(Functions {
                    expand: *library.get(name("pre").as_bytes())?,
                    encrypt: *library.get(name("enc").as_bytes())?,
                    decrypt: *library.get(name("dec").as_bytes())?,
                })
            };
            Ok(Self { functions: [functions(128)?, functions(256)?], _library: library })
        }
    }

    /// `None` unless the key has 16 or 32 bytes.
    pub fn key(&'static self, bytes: &[u8]) -> Option<Key> {
        let functions = self.functions[[16, 32].iter().position(|len| *len == bytes.len())?];
        let mut data = Box::new(KeyData([0; _]));
        // SAFETY: the CPU has the function's instructions, the key has the length that the function is for, and
        // `data` is large enough.
        unsafe { (functions.expand)(bytes.as_ptr(), &mut *data) };
        Some(Key { data, functions })
    }
}

impl Key {
    #[inline(always)]
    fn run(
        &self,
        crypt: Crypt,
        nonce: &[u8; NONCE_LEN],
        associated: &[u8],
        text: &mut [u8],
        tag: &mut [u8; TAG_LEN],
    ) {
        let (mut scratch, len, text) =
            (std::mem::MaybeUninit::uninit(), text.len() as u64, text.as_mut_ptr());
        // SAFETY: `crypt` is for this key's length, and only reads the key. Each buffer has the length that is given
        // for it or that the function assumes, and the function may work in place. It keeps no pointer. Threads that
        // call it at once race only on the library's error code, which no one reads.
        unsafe {
            crypt(
                &*self.data,
                scratch.as_mut_ptr(),
                text,
                text,
                len,
                nonce.as_ptr(),
                associated.as_ptr(),
                associated.len() as u64,
                tag.as_mut_ptr(),
                TAG_LEN as u64,
            )
        }
    }

    #[inline]
    pub fn seal(&self, nonce: &[u8; NONCE_LEN], associated: &[u8], text: &mut [u8], tag: &mut [u8; TAG_LEN]) {
        self.run(self.functions.encrypt, nonce, associated, text, tag);
    }

    /// Decrypts a forgery too. Returns the tag that the text must have come with, for the caller to compare.
    #[inline]
    pub fn decrypt(&self, nonce: &[u8; NONCE_LEN], associated: &[u8], text: &mut [u8]) -> [u8; TAG_LEN] {
        let mut tag = [0; TAG_LEN];
        self.run(self.functions.decrypt, nonce, associated, text, &mut tag);
        tag
    }
}

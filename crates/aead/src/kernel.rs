//! Chooses the cipher's implementation, its SIMD kernel, by CPU detection and a self-check against `ring`.

use std::sync::OnceLock;

#[cfg(target_arch = "x86_64")]
use crate::avx2::Avx2;
#[cfg(target_arch = "x86_64")]
use crate::avx512::Avx512;
#[cfg(target_arch = "aarch64")]
use crate::neon::Neon;
use crate::vector::Block;
use crate::{Cipher, Job, Key, TAG_LEN, library};

/// The environment variable that names a kernel to use instead of the default, if the CPU supports it.
const OVERRIDE_VARIABLE: &str = "LANEGATE_CIPHER";

/// An implementation of the cipher that this CPU can run.
#[derive(Clone, Copy)]
pub struct Kernel(Kind);

#[derive(Clone, Copy)]
enum Kind {
    Library,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

pub struct Choice {
    pub kernel: Kernel,
    /// The preferred kernel, if it failed its self-check. `kernel` is then the library.
    pub faulty: Option<Kernel>,
}

impl Kernel {
    pub const LIBRARY: Self = Self(Kind::Library);

    /// Every kernel that this CPU supports: the SIMD kernels, the fastest first, and then the library.
    pub fn available() -> Vec<Self> {
        let kinds = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Kind::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Kind::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Kind::Neon),
            Some(Kind::Library),
        ];
        kinds.into_iter().flatten().map(Self).collect()
    }

    /// Whether the kernel is used only if the environment names it. NEON has run only under emulation, so it is not
    /// known to be faster than the library.
    pub fn is_opt_in(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "aarch64")]
            Kind::Neon(_) => true,
            _ => false,
        }
    }

    fn named_or_default(name: &str) -> Self {
        let available = Self::available();
        let named = available.iter().find(|it| it.name() == name);
        *named.or_else(|| available.iter().find(|it| !it.is_opt_in())).unwrap_or(&Self::LIBRARY)
    }

    pub fn choose() -> &'static Choice {
        static CHOICE: OnceLock<Choice> = OnceLock::new();
        CHOICE.get_or_init(|| {
            let kernel = Self::named_or_default(&std::env::var(OVERRIDE_VARIABLE).unwrap_or_default());
            if agrees_with_library(
                |jobs| Cipher::new(kernel).seal(jobs),
                |jobs| Cipher::new(kernel).open(jobs),
            ) {
                Choice { kernel, faulty: None }
            } else {
                Choice { kernel: Self::LIBRARY, faulty: Some(kernel) }
            }
        })
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Kind::Library => "library",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon(_) => "neon",
        }
    }

    #[cfg_attr(
        not(any(target_arch = "x86_64", target_arch = "aarch64")),
        allow(unused_variables, clippy::ptr_arg)
    )]
    pub(crate) fn run<const SEAL: bool>(self, jobs: &mut [Job], keystream: &mut Vec<Block>) {
        match self.0 {
            Kind::Library if SEAL => jobs.iter_mut().for_each(library::seal),
            Kind::Library => jobs.iter_mut().for_each(library::open),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(cpu) => cpu.run::<SEAL>(jobs, keystream),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(cpu) => cpu.run::<SEAL>(jobs, keystream),
            #[cfg(target_arch = "aarch64")]
            Kind::Neon(cpu) => cpu.run::<SEAL>(jobs, keystream),
        }
    }
}

/// The self-check. Its batches have mixed keys, and lengths that lead the kernels along their different ways.
fn agrees_with_library(seal: impl Fn(&mut [Job]), open: impl Fn(&mut [Job])) -> bool {
    let mixed = [&[0, 1420, 1, 48, 48, 63, 64, 65, 577, 2048, 16, 1424][..], &[144; 16]].concat();
    let batches: [(&[usize], &[usize]); 5] = [
        (&mixed, &[4, 9, 23, 24]),
        (&[48], &[]),
        (&[1424, 1000, 700], &[1]),
        (&[100; 16], &[0, 15]),
        (&[48; 16], &[7]),
    ];
    batches.into_iter().all(|(lens, forged)| agrees_on_batch(lens, forged, &seal, &open))
}

fn agrees_on_batch(
    lens: &[usize],
    forged: &[usize],
    seal: impl Fn(&mut [Job]),
    open: impl Fn(&mut [Job]),
) -> bool {
    fn jobs<'a>(keys: &'a [Key], messages: &'a mut [Vec<u8>]) -> Vec<Job<'a>> {
        let numbered = messages.iter_mut().zip(keys.iter().cycle()).zip(u64::from(u32::MAX) - 5..);
        numbered.filter_map(|((message, key), counter)| Job::new(key, counter, message)).collect()
    }

    let keys = [1u8, 2, 3].map(|seed| Key::new(&std::array::from_fn(|at| seed.wrapping_mul(at as u8 + 77))));
    let message = |len: usize| (0..len + TAG_LEN).map(|at| (at * 7 + len) as u8).collect::<Vec<u8>>();
    let plaintext: Vec<_> = lens.iter().copied().map(message).collect();
    let (mut ours, mut expected) = (plaintext.clone(), plaintext.clone());
    seal(&mut jobs(&keys, &mut ours));
    jobs(&keys, &mut expected).iter_mut().for_each(library::seal);
    if ours != expected {
        return false;
    }

    forged.iter().for_each(|at| ours[*at][0] ^= 1);
    let sealed = ours.clone();
    let mut batch = jobs(&keys, &mut ours);
    open(&mut batch);
    batch.iter().enumerate().all(|(at, job)| match forged.contains(&at) {
        // Our kernels leave a forgery unchanged, and `ring` zeroes it.
        true => {
            !job.authentic && (sealed[at].starts_with(job.text) || job.text.iter().all(|byte| *byte == 0))
        }
        false => job.authentic && plaintext[at].starts_with(job.text),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seal(jobs: &mut [Job]) {
        jobs.iter_mut().for_each(library::seal);
    }

    fn open(jobs: &mut [Job]) {
        jobs.iter_mut().for_each(library::open);
    }

    #[test]
    fn the_default_is_the_fastest_kernel_but_never_neon() {
        let expected = if cfg!(target_arch = "aarch64") { "library" } else { Kernel::available()[0].name() };
        for name in ["", "no such kernel"] {
            assert_eq!(Kernel::named_or_default(name).name(), expected);
        }
    }

    #[test]
    fn every_kernel_can_be_named_and_passes_the_self_check() {
        for kernel in Kernel::available() {
            assert_eq!(Kernel::named_or_default(kernel.name()).name(), kernel.name());
            let cipher = || Cipher::new(kernel);
            assert!(agrees_with_library(|jobs| cipher().seal(jobs), |jobs| cipher().open(jobs)));
        }
    }

    #[test]
    fn the_choice_follows_the_environment() {
        let wanted = std::env::var("LANEGATE_CIPHER").unwrap_or_default();
        assert!(Kernel::choose().faulty.is_none());
        assert_eq!(Kernel::choose().kernel.name(), Kernel::named_or_default(&wanted).name());
    }

    #[test]
    fn the_self_check_notices_each_kind_of_fault() {
        assert!(agrees_with_library(seal, open));
        let wrong_tag = |jobs: &mut [Job]| {
            seal(jobs);
            jobs[7].tag[15] ^= 1;
        };
        assert!(!agrees_with_library(wrong_tag, open));
        let accepts_everything = |jobs: &mut [Job]| {
            open(jobs);
            jobs.iter_mut().for_each(|job| job.authentic = true);
        };
        assert!(!agrees_with_library(seal, accepts_everything));
        let wrong_text = |jobs: &mut [Job]| {
            open(jobs);
            jobs[1].text[1419] ^= 1;
        };
        assert!(!agrees_with_library(seal, wrong_text));
    }
}

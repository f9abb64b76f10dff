//! No kernel reads or writes a byte outside a message. Each message here touches a page that allows no access, so a
//! stray access ends the test with SIGSEGV, even one whose result is masked or written back unchanged.
#![allow(unsafe_code)]

use std::ffi::c_void;

use fastrand::Rng;
use lanegate_aead::{Cipher, Job, Kernel, Key, TAG_LEN};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use rustix::param::page_size;

const LONGEST_TEXT: usize = 2100;
const LARGEST_BATCH: usize = 40;

#[derive(Clone, Copy, Debug)]
enum Edge {
    Start,
    End,
}

/// One usable page between two guard pages.
struct GuardedPage(*mut c_void);

impl GuardedPage {
    fn new() -> Self {
        let page = page_size();
        // SAFETY: the kernel picks an unused address, and the page that is opened lies within the new mapping.
        unsafe {
            let start = mmap_anonymous(std::ptr::null_mut(), 3 * page, ProtFlags::empty(), MapFlags::PRIVATE)
                .unwrap();
            mprotect(start.byte_add(page), page, MprotectFlags::READ | MprotectFlags::WRITE).unwrap();
            Self(start)
        }
    }

    fn bytes_at(&mut self, edge: Edge, len: usize) -> &mut [u8] {
        let page = page_size();
        // SAFETY: the middle page is readable, writable and initialised, and `self` is borrowed for as long as it is.
        let usable = unsafe { std::slice::from_raw_parts_mut(self.0.byte_add(page).cast(), page) };
        match edge {
            Edge::Start => &mut usable[..len],
            Edge::End => &mut usable[page - len..],
        }
    }
}

impl Drop for GuardedPage {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and no slice of it outlives `self`.
        unsafe { munmap(self.0, 3 * page_size()) }.unwrap();
    }
}

/// Seals and opens texts of these lengths with every kernel, at both edges of their pages.
fn check(pages: &mut [GuardedPage], lens: &[usize]) {
    fn jobs<'a>(key: &'a Key, messages: &'a mut [&mut [u8]]) -> Vec<Job<'a>> {
        (0..).zip(messages).map(|(counter, message)| Job::new(key, counter, message).unwrap()).collect()
    }

    assert!(lens.len() <= pages.len());
    let key = Key::new(&[7; 32]);
    for kernel in Kernel::available() {
        let mut cipher = Cipher::new(kernel);
        for edge in [Edge::Start, Edge::End] {
            let mut messages: Vec<_> =
                pages.iter_mut().zip(lens).map(|(page, len)| page.bytes_at(edge, len + TAG_LEN)).collect();
            cipher.seal(&mut jobs(&key, &mut messages));
            // If one packet is forged, a kernel decrypts only the other lanes.
            let forged = (lens.len() > 1).then(|| lens[0] % lens.len());
            forged.inspect(|at| messages[*at][0] ^= 1);
            let mut batch = jobs(&key, &mut messages);
            cipher.open(&mut batch);
            for (at, job) in batch.iter().enumerate() {
                assert_eq!(
                    job.is_authentic(),
                    Some(at) != forged,
                    "{} at {edge:?} of {lens:?}",
                    kernel.name()
                );
            }
        }
    }
}

fn pages() -> [GuardedPage; LARGEST_BATCH] {
    std::array::from_fn(|_| GuardedPage::new())
}

#[test]
fn packets_of_one_length_are_not_overrun() {
    let mut pages = pages();
    for len in 0..=LONGEST_TEXT {
        // One packet alone, and enough to fill the widest kernel's lanes with one left over.
        check(&mut pages, &[len]);
        check(&mut pages, &[len; 17]);
    }
}

#[test]
fn packets_of_mixed_lengths_are_not_overrun() {
    let (mut pages, mut random) = (pages(), Rng::with_seed(1));
    for size in 2..=LARGEST_BATCH {
        for longest in [16, 64, 200, 700, LONGEST_TEXT].repeat(4) {
            check(&mut pages, &Vec::from_iter((0..size).map(|_| random.usize(..=longest))));
        }
    }
}

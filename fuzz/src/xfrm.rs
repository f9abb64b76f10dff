#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| lanegate_fuzz_cases::xfrm::run(bytes));

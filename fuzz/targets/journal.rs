//! Checks that no bytes in a journal make its reader panic.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pavane::testing::read_journal_bytes(bytes));

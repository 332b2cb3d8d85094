//! `tokenweir lint`, as the real binary on files of our own.

#![allow(clippy::unwrap_used)]

mod lint {
    mod bad_input;
    mod fixes;
    mod folder;
    mod formats;
    mod presence;
    mod sources;
    mod verdicts;
}

//! WASI starts a program with no working folder and no temporary folder. This sets both before any test runs.
#![cfg(target_os = "wasi")]

#[used]
#[allow(unsafe_code)]
// SAFETY: the section holds functions without arguments, which the C library calls before `main`.
#[unsafe(link_section = ".init_array")]
static SET_FOLDERS: extern "C" fn() = set_folders;

extern "C" fn set_folders() {
    std::env::set_current_dir(env!("CARGO_MANIFEST_DIR")).unwrap();
    tempfile::env::override_temp_dir(env!("CARGO_TARGET_TMPDIR").as_ref()).unwrap();
}

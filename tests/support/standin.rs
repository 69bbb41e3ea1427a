//! Loading the stand-in device, and steering it.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char, c_void},
    io::ErrorKind,
    os::unix::fs::symlink,
    process::{Command, Output},
};

/// Tells a process that it was started to run on the stand-in.
const INSIDE: &str = "VERBLINE_STANDIN_INSIDE";

/// Whether it is loaded, be that by [`command`] or by `scripts/standin`.
pub fn is_in_use() -> bool {
    std::env::var_os("VERBLINE_STANDIN").is_some()
}

/// Whether its cards must be opened with their IP addresses, which no GID or interface tells.
pub fn hides_addresses() -> bool {
    let hidden =
        ["infiniband", "virtual", "managed", "partitioned", "siw", "erdma", "chelsio", "irdma"];
    std::env::var("VERBLINE_STANDIN").is_ok_and(|profile| hidden.contains(&&*profile))
}

/// Which of its cards are the near and the far end's.
pub fn cards() -> [u8; 2] {
    let is_several = std::env::var("VERBLINE_STANDIN").is_ok_and(|profile| profile == "several");
    if is_several { [2, 3] } else { [0, 1] }
}

pub fn is_loaded() -> bool {
    std::env::var_os(INSIDE).is_some()
}

/// This program again, with the stand-in's `profile` in place of rdma-core.
pub fn command(profile: &str) -> Command {
    let program = std::env::current_exe().unwrap();
    // Cargo builds the stand-in beside the program, because it is a dev-dependency.
    let (library, folder) =
        (program.with_file_name("libverbline_standin.so"), program.with_file_name("standin"));
    assert!(library.exists(), "{} is missing", library.display());
    std::fs::create_dir_all(&folder).unwrap();
    for name in ["libibverbs.so.1", "librdmacm.so.1"] {
        let linked = symlink("../libverbline_standin.so", folder.join(name));
        assert!(
            linked.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::AlreadyExists),
            "{linked:?}"
        );
    }
    let mut command = Command::new(program);
    command.env("LD_LIBRARY_PATH", folder).env("VERBLINE_STANDIN", profile).env(INSIDE, "1");
    // It is meant for the tests on other fabrics.
    command.env_remove("VERBLINE_DEVICE");
    command
}

/// Runs the calling test on `profile`. Inside that run, it calls `body` and returns `None`.
pub fn rerun(profile: &str, body: impl FnOnce()) -> Option<Output> {
    rerun_with(profile, |_| {}, body)
}

fn rerun_with(
    profile: &str,
    prepare: impl FnOnce(&mut Command),
    body: impl FnOnce(),
) -> Option<Output> {
    if is_loaded() {
        if std::env::var("VERBLINE_STANDIN").unwrap() == profile {
            // SAFETY: it takes no pointer. A hang then ends in `SIGALRM`.
            unsafe { libc::alarm(120) };
            body();
        }
        return None;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = command(profile);
    prepare(command.args(["--exact", &test, "--nocapture", "--include-ignored"]));
    let output = command.output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("running 1 test"), "{output:?}");
    Some(output)
}

/// Runs `body` on each of `profiles`, and fails if it fails or breaks a rule.
pub fn on(profiles: &[&str], body: impl Fn()) {
    profiles.iter().for_each(|profile| on_with(profile, |_| {}, &body));
}

/// Likewise on one, in a process whose command `prepare` has changed.
pub fn on_with(profile: &str, prepare: impl FnOnce(&mut Command), body: impl FnOnce()) {
    if let Some(Output { status, stderr, .. }) = rerun_with(profile, prepare, body) {
        // It may tell of a skip.
        eprint!("{}", String::from_utf8_lossy(&stderr));
        assert!(status.success(), "on {profile}: {status}");
    }
}

fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: both names are C strings, and the library has no constructor with a precondition.
    let symbol = unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY);
        assert!(!library.is_null(), "the stand-in cannot be loaded");
        libc::dlsym(library, name.as_ptr())
    };
    assert!(!symbol.is_null(), "the stand-in has no {name:?}");
    symbol
}

/// Calls a function of `standin/src/control.rs`, where each is described.
macro_rules! control {
    ($name:literal($($argument:expr => $type:ty),*) -> $output:ty) => {{
        // SAFETY: the signature is the one that the stand-in exports under this name.
        let function = unsafe {
            std::mem::transmute::<*mut c_void, extern "C" fn($($type),*) -> $output>(symbol($name))
        };
        function($($argument),*)
    }};
}

pub fn fail(function: &CStr, calls_to_spare: u32, errno: i32) {
    control!(c"standin_fail"(function.as_ptr() => *const c_char, calls_to_spare => u32, errno => i32) -> ())
}

pub fn keep_failing(function: &CStr, errno: i32) {
    control!(c"standin_keep_failing"(function.as_ptr() => *const c_char, errno => i32) -> ())
}

pub fn call_off() -> bool {
    control!(c"standin_call_off"() -> bool)
}

pub fn called() -> Vec<&'static CStr> {
    let names = (0..).map(|index| control!(c"standin_called"(index => usize) -> *const c_char));
    // SAFETY: the stand-in's names are static C strings.
    names.take_while(|name| !name.is_null()).map(|name| unsafe { CStr::from_ptr(name) }).collect()
}

pub fn refused_destruction() -> bool {
    control!(c"standin_refused_destruction"() -> bool)
}

pub fn hold() {
    control!(c"standin_hold"() -> ())
}

pub fn hold_until_arming() {
    control!(c"standin_hold_until_arming"() -> ())
}

pub fn release() {
    control!(c"standin_release"() -> ())
}

pub fn raise(card: usize, event_type: u32, number: u32) {
    control!(c"standin_raise"(card => usize, event_type => u32, number => u32) -> ())
}

pub fn stop(card: usize, number: u32) {
    control!(c"standin_stop"(card => usize, number => u32) -> ())
}

pub fn cut(card: usize, is_cut: bool) {
    control!(c"standin_cut"(card => usize, is_cut => bool) -> ())
}

pub fn overruns() -> u32 {
    control!(c"standin_overruns"() -> u32)
}

pub fn miss_neighbour(count: u32) {
    control!(c"standin_miss_neighbour"(count => u32) -> ())
}

pub fn remove(card: usize) {
    control!(c"standin_remove"(card => usize) -> ())
}

pub fn live_objects() -> usize {
    control!(c"standin_live_objects"() -> usize)
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Traffic {
    pub doorbells: u64,
    pub messages: u64,
}

pub fn traffic() -> Traffic {
    control!(c"standin_traffic"() -> Traffic)
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Setup {
    pub relaxed_regions: usize,
    pub ordered_regions: usize,
    pub lockless_queue_pairs: usize,
    pub lockless_completion_queues: usize,
    pub completion_vectors: u64,
    pub queue_pairs: usize,
    pub partition: i64,
    pub service_level: i64,
    pub traffic_class: i64,
    pub static_rate: i64,
    pub ece: i64,
    pub type_of_service: i64,
}

pub fn setup() -> Setup {
    control!(c"standin_setup"() -> Setup)
}

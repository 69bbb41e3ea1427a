//! OpenSM on a subnet that ibsim simulates, and a port of that subnet through libibumad.

use std::{
    ffi::{CStr, c_char, c_int, c_long, c_void},
    fs,
    path::PathBuf,
    process::{Child, Command, Stdio},
    ptr::null,
};

/// That of the port which a test uses, and the manager's.
pub const LID: u16 = 3;
const MANAGER_LID: u16 = 2;
const ADMINISTRATION: u8 = 3;
const TOPOLOGY: &str = "\
Switch 4 \"switch\"\n[1] \"manager\"[1]\n[2] \"client\"[1]\n\n\
Hca 1 \"manager\"\n[1] \"switch\"[1]\n\n\
Hca 1 \"client\"\n[1] \"switch\"[2]\n\n\
do Baselid \"switch\"[0] 1\ndo Baselid \"manager\"[1] 2\ndo Baselid \"client\"[1] 3\n";

pub struct OpenSm {
    folder: PathBuf,
    programs: Vec<Child>,
}

impl OpenSm {
    /// Returns once the subnet is up.
    pub fn start() -> Self {
        let folder = std::env::temp_dir().join(format!("verbline-opensm-{}", std::process::id()));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("topology"), TOPOLOGY).unwrap();
        let mut this = Self { folder, programs: Vec::new() };
        let mut simulator = Command::new("ibsim");
        this.run(simulator.args(["--start", "--no-console", "topology"]));
        let name = format!("@{}:ctl", this.socket_name());
        crate::rig::eventually("ibsim listens", || {
            fs::read_to_string("/proc/net/unix").unwrap().contains(&name)
        });
        let mut manager = Command::new("/usr/sbin/opensm");
        this.put_on_node(&mut manager, "manager");
        manager.env("OSM_CACHE_DIR", &this.folder).env("OSM_TMP_DIR", &this.folder);
        this.run(manager.args(["--log_file", "log", "-d2", "--config", "/dev/null"]));
        crate::rig::eventually("OpenSM has the subnet up", || {
            fs::read_to_string(this.folder.join("log")).is_ok_and(|log| log.contains("SUBNET UP"))
        });
        this
    }

    /// Makes [`Port::open`] work in `command`.
    pub fn attach(&self, command: &mut Command) {
        self.put_on_node(command, "client");
    }

    fn put_on_node(&self, command: &mut Command, node: &str) {
        let library =
            format!("/usr/lib/{}-linux-gnu/umad2sim/libumad2sim.so", std::env::consts::ARCH);
        self.enter(command).env("LD_PRELOAD", library).env("SIM_HOST", node);
    }

    fn enter<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.current_dir(&self.folder).env("IBSIM_SOCKNAME", self.socket_name())
    }

    fn socket_name(&self) -> String {
        format!("verbline-{}", std::process::id())
    }

    fn run(&mut self, command: &mut Command) {
        let program = self.enter(command).stdout(Stdio::null()).spawn();
        self.programs.push(program.expect("ibsim-utils and opensm are installed"));
    }
}

impl Drop for OpenSm {
    fn drop(&mut self) {
        for program in self.programs.iter_mut().rev() {
            let _ = program.kill().and_then(|()| program.wait());
        }
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Calls a function of libibumad that returns an `int`.
macro_rules! umad {
    ($name:literal $(, $value:expr => $type:ty)*) => {{
        let function: unsafe extern "C" fn($($type),*) -> c_int = std::mem::transmute(symbol($name));
        function($($value),*)
    }};
}

fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: both names are strings, and the library stays loaded.
    let found = unsafe {
        libc::dlsym(libc::dlopen(c"libibumad.so.3".as_ptr(), libc::RTLD_NOW), name.as_ptr())
    };
    assert!(!found.is_null(), "libibumad.so.3 has no {name:?}");
    found
}

/// Room for an `ib_user_mad`: its header, and then a MAD.
#[repr(C, align(8))]
struct Packet([u8; 64 + 256]);

/// The simulated port, with an agent of the administrator's class.
pub struct Port {
    id: c_int,
    agent: c_int,
    header_len: usize,
}

impl Port {
    pub fn open() -> Self {
        let mut reports: [c_long; 2] = [1 << 6, 0];
        // SAFETY: the signatures are those of `infiniband/umad.h`, and the mask has its 128 bits.
        unsafe {
            let id = umad!(c"umad_open_port", null() => *const c_char, 0 => c_int);
            // ibsim crashes over a packet with no agent, and the manager queries a port that says it is one.
            let [_, _, agent] = [(0x01, 1), (0x81, 1), (ADMINISTRATION.into(), 2)].map(|(class, version)| {
                umad!(c"umad_register", id => c_int, class => c_int, version => c_int, 0 => u8, reports.as_mut_ptr() => *mut c_long)
            });
            // ibsim hands what comes unasked only to a port that says so.
            assert!(libc::open(c"/dev/infiniband/issm0".as_ptr(), libc::O_RDONLY) >= 0);
            let header_len = umad!(c"umad_size") as usize;
            assert!(id >= 0 && agent >= 0 && header_len <= 64, "{id}, {agent}, {header_len}");
            Self { id, agent, header_len }
        }
    }

    /// Sends a MAD to the subnet administrator.
    pub fn send(&self, mad: &[u8; 256]) {
        let mut packet = Packet([0; 320]);
        packet.0[self.header_len..][..256].copy_from_slice(mad);
        let (packet, qkey) = (packet.0.as_mut_ptr(), 0x8001_0000_u32 as c_int);
        // SAFETY: as above, and the packet has its header and 256 bytes.
        let status = unsafe {
            umad!(c"umad_set_addr", packet => *mut u8, MANAGER_LID.into() => c_int, 1 => c_int, 0 => c_int, qkey => c_int);
            umad!(c"umad_send", self.id => c_int, self.agent => c_int, packet => *mut u8, 256 => c_int, 0 => c_int, 0 => c_int)
        };
        assert_eq!(status, 0);
    }

    pub fn try_recv(&self) -> Option<[u8; 256]> {
        let (mut packet, mut len) = (Packet([0; 320]), 256);
        // SAFETY: as above.
        let agent = unsafe {
            umad!(c"umad_recv", self.id => c_int, packet.0.as_mut_ptr() => *mut u8, &mut len => *mut c_int, 1 => c_int)
        };
        packet.0[self.header_len..]
            .first_chunk()
            .copied()
            .filter(|mad| agent >= 0 && mad[1] == ADMINISTRATION)
    }
}

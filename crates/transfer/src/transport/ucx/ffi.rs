//! The few calls of UCX's `ucp.h` that we use, looked up at run time.
//!
//! UCX reads only the fields that a struct's mask names, so each is declared up to the last that
//! we set, and stays valid as later versions append more. `header_check` compares all of this with
//! UCX's headers.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    io,
    path::PathBuf,
    sync::OnceLock,
};

use libloading::Library;

const FOLDER_VARIABLE: &str = "KVFERRY_UCX_LIB";
/// Reads over TCP stall in older ones.
pub const OLDEST_VERSION: (u32, u32) = (1, 14);

pub type Handle = *mut c_void;
pub type Status = i8;
pub const IN_PROGRESS: Status = 1;
pub const BUSY: Status = -15;
pub(super) const LAST_STATUS: isize = -100;

/// Reads, waking up, and messages.
pub const FEATURES: u64 = 1 << 1 | 1 << 4 | 1 << 6;
pub const THREAD_MODE_SERIALIZED: c_uint = 1;
pub const ERROR_MODE_PEER: c_uint = 1;
pub const CLOSE_BY_FORCE: u32 = 1;

#[repr(C)]
pub struct ContextParams {
    pub mask: u64,
    pub features: u64,
    /// The request's size and hooks, and the tag mask.
    pub unset: [usize; 4],
    pub workers_on_several_threads: c_int,
}
pub const CONTEXT_FIELDS: u64 = 1 | 1 << 5;

#[repr(C)]
#[derive(Default)]
pub struct ContextAttributes {
    pub mask: u64,
    /// The request's size and the thread mode.
    pub unset: [usize; 2],
    /// A bit for each kind of memory that UCX can move.
    pub memory_types: u64,
}
pub const CONTEXT_MEMORY_TYPES: u64 = 1 << 2;
pub const HOST_MEMORY: c_uint = 0;
pub const CUDA_MEMORY: c_uint = 1;

#[repr(C)]
pub struct WorkerParams {
    pub mask: u64,
    pub thread_mode: c_uint,
}
pub const WORKER_FIELDS: u64 = 1;

#[repr(C)]
pub struct MapParams {
    pub mask: u64,
    pub address: *mut u8,
    pub length: usize,
    pub flags: c_uint,
    pub protection: c_uint,
    pub memory_type: c_uint,
}
pub const MAP_FIELDS: u64 = 0b1_1011;
/// Local reads and writes, and remote reads. UCX ignores it: its keys allow remote writes too.
pub const PROTECTION: c_uint = 1 | 1 << 1 | 1 << 8;

#[repr(C)]
pub struct EndpointParams {
    pub mask: u64,
    pub address: *const u8,
    pub error_mode: c_uint,
    pub on_error: extern "C" fn(Handle, Handle, Status),
    pub on_error_argument: usize,
}
pub const ENDPOINT_FIELDS: u64 = 0b111;

#[repr(C)]
#[derive(Default)]
pub struct RequestParams {
    pub mask: u32,
    pub flags: u32,
    /// From `request` to `recv_info`.
    pub unset: [usize; 7],
    pub registration: usize,
}
pub const REQUEST_FLAGS: u32 = 1 << 4;
pub const REQUEST_REGISTRATION: u32 = 1 << 8;
pub const REQUEST_ONE_OF_MANY: u32 = 1 << 19;
pub const SEND_FOR_REPLY: u32 = 1;
pub const SEND_EAGERLY: u32 = 1 << 1;

/// It gets its argument, then the header and the body with their lengths.
pub type Handler =
    unsafe extern "C" fn(Handle, *const u8, usize, *const u8, usize, &Received) -> Status;

#[repr(C)]
pub struct HandlerParams {
    pub mask: u64,
    pub kind: c_uint,
    pub flags: u32,
    pub handler: Handler,
    pub argument: *const c_void,
}
pub const HANDLER_FIELDS: u64 = 0b1111;
pub const WHOLE_MESSAGES: u32 = 1;

#[repr(C)]
pub struct Received {
    pub flags: u64,
    pub reply_endpoint: Handle,
}
pub const HAS_REPLY_ENDPOINT: u64 = 1;
pub const BY_RENDEZVOUS: u64 = 1 << 17;

#[repr(C)]
pub struct EndpointAttributes {
    pub mask: u64,
    /// The name, and two socket addresses.
    pub unset: [u64; 36],
    /// Each lane's transport and device.
    pub lanes: *mut [*const c_char; 2],
    pub lane_count: c_uint,
    pub lane_bytes: usize,
}
pub const ENDPOINT_LANES: u64 = 1 << 3;

macro_rules! calls {
    ($($name:ident($($argument:ty),*) $(-> $answer:ty)?;)*) => {
        pub struct Ucp {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $answer)?,)*
        }

        /// Each call's name, and the sizes of its result and of its arguments.
        #[cfg(test)]
        pub const SIGNATURES: &[(&str, &[usize])] =
            &[$((stringify!($name), &[size_of::<($($answer,)?)>() $(, size_of::<$argument>())*]),)*];

        impl Ucp {
            /// # Safety
            /// The library must be UCX's, and never be unloaded.
            unsafe fn look_up(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of `ucp.h`.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)* }) }
            }
        }
    };
}

calls! {
    ucp_get_version(*mut c_uint, *mut c_uint, *mut c_uint);
    ucs_status_string(Status) -> *const c_char;
    ucp_config_read(*const c_char, *const c_char, *mut Handle) -> Status;
    ucp_config_modify(Handle, *const c_char, *const c_char) -> Status;
    ucp_config_release(Handle);
    ucp_init_version(c_uint, c_uint, *const ContextParams, Handle, *mut Handle) -> Status;
    ucp_context_query(Handle, *mut ContextAttributes) -> Status;
    ucp_cleanup(Handle);
    ucp_mem_map(Handle, *const MapParams, *mut Handle) -> Status;
    ucp_mem_unmap(Handle, Handle) -> Status;
    ucp_rkey_pack(Handle, Handle, *mut Handle, *mut usize) -> Status;
    ucp_rkey_buffer_release(Handle);
    ucp_worker_create(Handle, *const WorkerParams, *mut Handle) -> Status;
    ucp_worker_destroy(Handle);
    ucp_worker_get_address(Handle, *mut Handle, *mut usize) -> Status;
    ucp_worker_release_address(Handle, Handle);
    ucp_worker_get_efd(Handle, *mut c_int) -> Status;
    ucp_worker_progress(Handle) -> c_uint;
    ucp_worker_arm(Handle) -> Status;
    ucp_worker_signal(Handle) -> Status;
    ucp_worker_set_am_recv_handler(Handle, *const HandlerParams) -> Status;
    ucp_ep_create(Handle, *const EndpointParams, *mut Handle) -> Status;
    ucp_ep_query(Handle, *mut EndpointAttributes) -> Status;
    ucp_ep_close_nbx(Handle, *const RequestParams) -> Handle;
    ucp_ep_rkey_unpack(Handle, *const u8, *mut Handle) -> Status;
    ucp_rkey_destroy(Handle);
    ucp_get_nbx(Handle, *mut u8, usize, u64, Handle, *const RequestParams) -> Handle;
    ucp_am_send_nbx(Handle, c_uint, *const u8, usize, *const u8, usize, *const RequestParams) -> Handle;
    ucp_request_check_status(Handle) -> Status;
    ucp_request_free(Handle);
}

impl Ucp {
    /// The process's UCX, or why there is none and what to do about it.
    pub fn get() -> io::Result<&'static Self> {
        // A failure is not kept, since it may come from a passing shortage of descriptors.
        static LOADED: OnceLock<Ucp> = OnceLock::new();
        let load = || Self::load().map(|ucp| LOADED.get_or_init(|| ucp));
        LOADED.get().map_or_else(load, Ok).map_err(|why| {
            let (major, minor) = OLDEST_VERSION;
            io::Error::other(format!(
                "{why}; install UCX {major}.{minor} or later, or set {FOLDER_VARIABLE} to the \
                 folder of its libucp.so.0"
            ))
        })
    }

    fn load() -> Result<Self, String> {
        let folder = PathBuf::from(std::env::var_os(FOLDER_VARIABLE).unwrap_or_default());
        let explain = |error: libloading::Error| match std::error::Error::source(&error) {
            Some(cause) => cause.to_string(),
            None => error.to_string(),
        };
        // SAFETY: loading runs only UCX's own constructors, and the library is leaked.
        let ucp = unsafe {
            let library = Library::new(folder.join("libucp.so.0")).map_err(explain)?;
            Self::look_up(Box::leak(Box::new(library))).map_err(explain)?
        };
        match ucp.version() {
            [major, minor, _] if (major, minor) < OLDEST_VERSION => {
                Err(format!("UCX {major}.{minor} is too old"))
            }
            _ => Ok(ucp),
        }
    }

    pub fn version(&self) -> [u32; 3] {
        let [mut major, mut minor, mut release] = [0; 3];
        // SAFETY: it writes the three numbers.
        unsafe { (self.ucp_get_version)(&mut major, &mut minor, &mut release) };
        [major, minor, release]
    }

    pub fn check(&self, action: &str, status: Status) -> io::Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: any status gives a terminated string in static memory.
        let text = unsafe { CStr::from_ptr((self.ucs_status_string)(status)) };
        Err(io::Error::other(format!("UCX cannot {action}: {}", text.to_string_lossy())))
    }

    /// What a non-blocking call returned: a request, or `None` if it is done already.
    pub fn started(&self, action: &str, answer: Handle) -> io::Result<Option<Handle>> {
        match answer as isize {
            status @ LAST_STATUS..=0 => self.check(action, status as Status).map(|()| None),
            _ => Ok(Some(answer)),
        }
    }
}

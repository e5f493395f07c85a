//! Has a C++ compiler compare `ffi` with the headers beside the library in `KVFERRY_UCX_LIB`.

use std::{ffi::c_char, io::Write, mem::offset_of, process::Command};

use super::ffi::*;

const PRELUDE: &str = "
#include <ucp/api/ucp.h>
#include <array>
#include <cstddef>
template <class T> constexpr size_t size = sizeof(T);
template <> constexpr size_t size<void> = 0;
template <class R, class... A> constexpr std::array<size_t, 1 + sizeof...(A)> sizes(R (*)(A...)) {
    return {size<R>, size<A>...};
}
";

fn field_size<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

/// Each field's offset and size. Our struct must also end within theirs.
macro_rules! structs {
    ($($ours:ty = $theirs:literal { $($field:ident: $member:literal),* })*) => {[$(
        format!("sizeof({}) >= {}", $theirs, size_of::<$ours>()),
        $(
            format!("offsetof({}, {}) == {}", $theirs, $member, offset_of!($ours, $field)),
            format!("sizeof((({} *)0)->{}) == {}", $theirs, $member, field_size(|it: &$ours| &it.$field)),
        )*
    )*]};
}

macro_rules! constants {
    ($($ours:ident = $theirs:literal)*) => {[$(format!("({}) == {}", $theirs, $ours),)*]};
}

fn claims() -> Vec<String> {
    let structs = structs! {
        ContextParams = "ucp_params_t" {
            mask: "field_mask", features: "features", workers_on_several_threads: "mt_workers_shared"
        }
        ContextAttributes = "ucp_context_attr_t" { mask: "field_mask", memory_types: "memory_types" }
        WorkerParams = "ucp_worker_params_t" { mask: "field_mask", thread_mode: "thread_mode" }
        MapParams = "ucp_mem_map_params_t" {
            mask: "field_mask", address: "address", length: "length", flags: "flags",
            protection: "prot", memory_type: "memory_type"
        }
        EndpointParams = "ucp_ep_params_t" {
            mask: "field_mask", address: "address", error_mode: "err_mode",
            on_error: "err_handler.cb", on_error_argument: "err_handler.arg"
        }
        RequestParams = "ucp_request_param_t" {
            mask: "op_attr_mask", flags: "flags", registration: "memh"
        }
        HandlerParams = "ucp_am_handler_param_t" {
            mask: "field_mask", kind: "id", flags: "flags", handler: "cb", argument: "arg"
        }
        Received = "ucp_am_recv_param_t" { flags: "recv_attr", reply_endpoint: "reply_ep" }
        EndpointAttributes = "ucp_ep_attr_t" {
            mask: "field_mask", lanes: "transports.entries", lane_count: "transports.num_entries",
            lane_bytes: "transports.entry_size"
        }
    };
    let constants = constants! {
        IN_PROGRESS = "UCS_INPROGRESS"
        BUSY = "UCS_ERR_BUSY"
        LAST_STATUS = "UCS_ERR_LAST"
        FEATURES = "UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP | UCP_FEATURE_AM"
        THREAD_MODE_SERIALIZED = "UCS_THREAD_MODE_SERIALIZED"
        ERROR_MODE_PEER = "UCP_ERR_HANDLING_MODE_PEER"
        CLOSE_BY_FORCE = "UCP_EP_CLOSE_FLAG_FORCE"
        CONTEXT_FIELDS = "UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED"
        CONTEXT_MEMORY_TYPES = "UCP_ATTR_FIELD_MEMORY_TYPES"
        HOST_MEMORY = "UCS_MEMORY_TYPE_HOST"
        CUDA_MEMORY = "UCS_MEMORY_TYPE_CUDA"
        WORKER_FIELDS = "UCP_WORKER_PARAM_FIELD_THREAD_MODE"
        MAP_FIELDS = "UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH \
            | UCP_MEM_MAP_PARAM_FIELD_PROT | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE"
        PROTECTION = "UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE \
            | UCP_MEM_MAP_PROT_REMOTE_READ"
        ENDPOINT_FIELDS = "UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE \
            | UCP_EP_PARAM_FIELD_ERR_HANDLER"
        REQUEST_FLAGS = "UCP_OP_ATTR_FIELD_FLAGS"
        REQUEST_REGISTRATION = "UCP_OP_ATTR_FIELD_MEMH"
        REQUEST_ONE_OF_MANY = "UCP_OP_ATTR_FLAG_MULTI_SEND"
        SEND_FOR_REPLY = "UCP_AM_SEND_FLAG_REPLY"
        SEND_EAGERLY = "UCP_AM_SEND_FLAG_EAGER"
        HANDLER_FIELDS = "UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS \
            | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG"
        WHOLE_MESSAGES = "UCP_AM_FLAG_WHOLE_MSG"
        HAS_REPLY_ENDPOINT = "UCP_AM_RECV_ATTR_FIELD_REPLY_EP"
        BY_RENDEZVOUS = "UCP_AM_RECV_ATTR_FLAG_RNDV"
        ENDPOINT_LANES = "UCP_EP_ATTR_FIELD_TRANSPORTS"
    };
    let lane = [
        "offsetof(ucp_transport_entry_t, transport_name) == 0".into(),
        format!("offsetof(ucp_transport_entry_t, device_name) == {}", size_of::<*const c_char>()),
    ];
    let calls = SIGNATURES.iter().map(|(name, sizes)| {
        let list = format!("{sizes:?}").replace('[', "{").replace(']', "}");
        format!("sizes(decltype(&{name})()) == std::array<size_t, {}>{list}", sizes.len())
    });
    structs.into_iter().chain(constants).chain(lane).chain(calls).collect()
}

/// The compiler's complaints, if any.
fn refute(claims: &[String]) -> Option<String> {
    let library = std::env::var("KVFERRY_UCX_LIB").unwrap();
    let mut source = tempfile::Builder::new().suffix(".cc").tempfile().unwrap();
    source.write_all(PRELUDE.as_bytes()).unwrap();
    claims.iter().for_each(|claim| writeln!(source, "static_assert(({claim}));").unwrap());
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++20", "-fsyntax-only", &format!("-I{library}/../include")]);
    let output = compiler.arg(source.path()).output().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into())
}

#[test]
#[ignore = "needs UCX's headers and a C++ compiler"]
fn ucx_headers_agree_with_our_structs_constants_and_calls() {
    if let Some(complaints) = refute(&claims()) {
        panic!("{complaints}");
    }
    let wrong = refute(&["offsetof(ucp_params_t, features) == 4".into()]);
    assert!(wrong.unwrap().contains("static assertion failed"));
}

//! The whole suite again, on the transports that need a library or a device.

use std::process::Command;

use kvferry_transfer::*;

use crate::support::*;

#[test]
#[ignore = "needs UCX"]
fn ucx_conforms_on_its_tcp_lanes() {
    rerun("ucx", &[("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "lo")]);
}

#[test]
#[ignore = "needs UCX"]
fn ucx_conforms_on_its_sm_lanes() {
    rerun("ucx", &[("UCX_TLS", "sm")]);
}

#[test]
#[ignore = "needs UCX"]
fn ucx_if_insisted_on_is_never_replaced_by_something_slower() {
    if std::env::var_os(TRANSPORTS_VARIABLE).is_none() {
        let mut alone = Command::new(std::env::current_exe().unwrap());
        alone.args(["--ignored", "ucx_if_insisted_on"]).env(TRANSPORTS_VARIABLE, "ucx");
        return assert!(alone.env("UCX_TLS", "sm").status().unwrap().success());
    }
    let [with, without] = [Transport::Ucx, Transport::Tcp].map(|it| Rank::new(it, cache(1)));
    let error = with.engine.connect(&without.address()).unwrap_err();
    assert!(error.to_string().contains("the peer does not use UCX"), "{error}");
    assert!(without.engine.connect(&with.address()).is_err());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pools_conform_over_tcp() {
    rerun("tcp", &[(GPU_VARIABLE, "0")]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pools_conform_over_cuda_ipc() {
    rerun("cuda-ipc", &[(GPU_VARIABLE, "0")]);
}

#[test]
#[ignore = "needs a GPU, and UCX built with CUDA"]
fn device_memory_conforms_over_ucx() {
    let lanes = [("UCX_TLS", "tcp,cuda_copy"), ("UCX_NET_DEVICES", "lo"), (GPU_VARIABLE, "0")];
    rerun("ucx", &lanes);
}

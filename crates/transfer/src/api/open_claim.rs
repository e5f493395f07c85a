use std::{fmt, sync::Arc};

use crate::runtime::{EngineRuntime, PeerInfo, RequestStatus, WaitMode};

/// What a claim and the transfer that is made from it both hold. Dropping it cancels the request.
pub(super) struct OpenClaim {
    pub runtime: Arc<EngineRuntime>,
    pub peer: Arc<PeerInfo>,
    pub status: Arc<RequestStatus>,
}

impl OpenClaim {
    pub fn cancel(&self) {
        self.runtime.cancel(&self.status);
    }
}

impl Drop for OpenClaim {
    fn drop(&mut self) {
        if !self.status.has_ended() {
            self.cancel();
            self.status.wait(WaitMode::Forever);
        }
    }
}

impl fmt::Debug for OpenClaim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} over {}", self.peer.address, self.peer.transport)
    }
}

//! An engine's part in a disaggregated pair, and the connectors by which a KV cache moves between the two.

use strum::Display;

use super::EngineFamily::{self, Sglang, Vllm};

/// What an engine shows of its part. Each field is `None` if the engine does not show it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pairing {
    pub role: Option<Role>,
    /// vLLM's `kv_connector`, or SGLang's transfer backend.
    pub connector: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Display)]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    Undivided,
    Prefill,
    Decode,
}

/// What a router must do for a connector.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    /// The prefill leg runs first, and its reply says where the KV cache is. The decode worker can do without it.
    Handover,
    /// Both legs run at once and meet in a room. The prefill worker samples the first token, and cannot be skipped.
    Room,
}

pub const NIXL_CONNECTOR: &str = "NixlConnector";

/// An engine's first row also stands for a connector that it does not show, or that has no row.
const CONNECTORS: [(EngineFamily, &str, Option<Protocol>); 6] = [
    (Vllm, NIXL_CONNECTOR, Some(Protocol::Handover)),
    (Vllm, "NixlPushConnector", Some(Protocol::Handover)),
    // These two need ids and addresses of the router's making.
    (Vllm, "MooncakeConnector", None),
    (Vllm, "MoRIIOConnector", None),
    (Sglang, "mooncake", Some(Protocol::Room)),
    (Sglang, "nixl", Some(Protocol::Room)),
];

impl Pairing {
    /// Returns `None` for an engine that the gateway cannot pair.
    pub fn protocol(&self, family: EngineFamily) -> Option<Protocol> {
        let mut rows = CONNECTORS.iter().filter(|row| row.0 == family);
        let own = rows.clone().find(|row| Some(row.1) == self.connector.as_deref());
        own.or_else(|| rows.next())?.2.filter(|_| self.role != Some(Role::Undivided))
    }

    /// Returns the role, if the engine is known to be one side of a pair.
    pub fn side(&self) -> Option<Role> {
        self.role.filter(|role| *role != Role::Undivided)
    }

    /// Reads vLLM's `kv_transfer_config`. The connectors without a row mostly offload a cache, and their role is no side.
    pub fn of_vllm(connector: Option<String>, kv_role: Option<&str>) -> Self {
        let has_row = CONNECTORS.iter().any(|row| Some(row.1) == connector.as_deref());
        let role = match kv_role {
            _ if connector.is_none() => Some(Role::Undivided),
            Some("kv_producer") if has_row => Some(Role::Prefill),
            Some("kv_consumer") if has_row => Some(Role::Decode),
            _ => None,
        };
        Self { role, connector }
    }
}

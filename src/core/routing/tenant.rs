//! Whose a request is, as far as the scheduler needs to know.

/// One key's standing on the backends of one model. The default is that of every request where there are no keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tenant {
    pub key: KeyId,
    /// Any number that identifies the engines that it contends for. What a key is served in one scope costs it nothing
    /// in another.
    pub scope: u64,
    /// A higher one goes first.
    pub priority: i32,
    /// Its share of the tokens, beside other keys of its priority.
    pub weight: f64,
    /// The number of higher priorities among the keys that may use those engines, whether or not they do.
    pub outranked_by: u8,
    /// Whether another such key has the same priority.
    pub has_equals: bool,
}

/// A hash of a key's name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyId(pub u64);

/// The tenants of one scope and one priority, which share by weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BandId {
    pub scope: u64,
    pub priority: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantId {
    pub band: BandId,
    pub key: KeyId,
}

impl Tenant {
    pub fn id(&self) -> TenantId {
        TenantId { band: BandId { scope: self.scope, priority: self.priority }, key: self.key }
    }
}

impl Default for Tenant {
    fn default() -> Self {
        Self { key: KeyId::default(), scope: 0, priority: 0, weight: 1.0, outranked_by: 0, has_equals: false }
    }
}

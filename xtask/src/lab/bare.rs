//! Two nodes and no Kubernetes, for tests of the hooks alone. It is up quickly even in a VM.

use std::{path::Path, sync::Arc};

use anyhow::Result;

use super::{Host, Node, network, site::Site, sys};

pub struct BareLab {
    pub near: Node,
    pub far: Node,
    _gateway: Host,
}

impl BareLab {
    pub fn start(logs: &Path) -> Result<Self> {
        sys::catch_interrupts()?;
        let site = Arc::new(Site::claim(logs)?);
        let gateway = Host::start(&site, "gateway")?;
        network::make_gateway(&gateway)?;
        let node = |name, number| Node::plug(Host::start(&site, name)?, number, &gateway);
        Ok(Self {
            near: node("near", 1)?,
            far: node("far", 9)?,
            _gateway: gateway,
        })
    }
}

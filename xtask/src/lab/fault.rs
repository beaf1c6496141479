//! A change to a host that is undone however the scenario ends.

use std::{mem, net::IpAddr};

use anyhow::Result;

use super::{Family, Host};

#[must_use = "dropping a fault heals it"]
pub struct Fault {
    host: Host,
    undo: String,
}

impl Host {
    /// Runs one script now, and the other on healing.
    pub fn stage(&self, script: &str, undo: &str) -> Result<Fault> {
        self.sh(script)?;
        Ok(Fault {
            host: self.clone(),
            undo: undo.into(),
        })
    }

    /// Puts an iptables rule, such as `OUTPUT -d 10.0.0.1 -j DROP`, first in its chain.
    pub fn stage_rule(&self, family: Family, table: &str, rule: &str) -> Result<Fault> {
        let iptables = format!("{} --wait -t {table}", family.iptables());
        self.stage(
            &format!("{iptables} -I {rule}"),
            &format!("{iptables} -D {rule}"),
        )
    }

    /// Gives the host an address on a new interface, the way Cilium makes `cilium_host`.
    pub fn stage_address(&self, interface: &str, address: IpAddr) -> Result<Fault> {
        self.stage(
            &format!(
                "ip link add {interface} up type veth peer name {interface}0
                 ip link set {interface}0 up; ip addr add {address} dev {interface}"
            ),
            &format!("ip link del {interface}"),
        )
    }
}

impl Fault {
    pub fn heal(mut self) -> Result<()> {
        self.host.sh(&mem::take(&mut self.undo)).map(drop)
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        if !self.undo.is_empty() {
            let _ = self.host.sh(&self.undo);
        }
    }
}

//! The stand-in socket load balancer on a node, and its maps. The program is in `xtask/balancer`.

use std::{
    fs::{self, File},
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader,
    maps::{HashMap, Map, MapData},
    programs::{CgroupAttachMode, CgroupSockAddr},
};

use super::{Host, Route};

const PINS: &str = "/sys/fs/bpf/tc/globals";
const TCP: u8 = 6;
pub const LOCAL_REDIRECT: u8 = 1;

/// Dropping it detaches the programs and unpins the maps.
pub struct Balancer {
    _programs: Ebpf,
    pins: PathBuf,
}

impl Balancer {
    /// Attaches where Cilium does: to the node's root cgroup.
    pub fn start(node: &Host) -> Result<Self> {
        Self::start_on(node, node.cgroup(), None)
    }

    /// `cgroup` is one of the node's, as the machine sees it. `errno` replaces EPERM where there is
    /// no backend, which needs Linux 5.18.
    pub fn start_on(node: &Host, cgroup: &Path, errno: Option<i32>) -> Result<Self> {
        let pins = node.path(PINS);
        fs::create_dir_all(&pins)?;
        let mut programs = EbpfLoader::new()
            .default_map_pin_directory(&pins)
            .override_global("ERRNO", &errno.unwrap_or(0), true)
            .load(aya::include_bytes_aligned!("balancer.o"))?;
        let cgroup = File::open(cgroup)?;
        for (_, program) in programs.programs_mut() {
            let program: &mut CgroupSockAddr = program.try_into()?;
            program.load()?;
            program.attach(&cgroup, CgroupAttachMode::Single)?;
        }
        Ok(Self {
            _programs: programs,
            pins,
        })
    }
}

impl Drop for Balancer {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.pins);
    }
}

/// A frontend's entries in a node's pinned maps.
pub struct Frontend {
    pins: PathBuf,
    address: SocketAddr,
    /// In the keys. Cilium wrote 0 before 1.17.
    pub protocol: u8,
    pub flags2: u8,
}

impl Frontend {
    pub fn of(node: &Host, address: SocketAddr) -> Self {
        Self {
            pins: node.path(PINS),
            address,
            protocol: TCP,
            flags2: 0,
        }
    }

    pub fn follow(node: &Host, route: &Route) -> Result<()> {
        Self::of(node, route.frontend)
            .send_to(&route.backends)
            .map(drop)
    }

    /// Fills the slots, then sets their count, as Cilium does. Gives the backends' new ids.
    pub fn send_to(&self, backends: &[SocketAddr]) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for (slot, backend) in (1..).zip(backends) {
            let id = self.free_id()?;
            self.set_backend(id, *backend)?;
            self.set_slot(slot, id, 0)?;
            ids.push(id);
        }
        self.set_slot(0, 0, backends.len().try_into()?)?;
        Ok(ids)
    }

    pub fn set_backend(&self, id: u32, backend: SocketAddr) -> Result<()> {
        let value = [&bytes(backend)[..], &[TCP, 0, 0, 0, 0, 0]].concat();
        match self.address {
            SocketAddr::V4(_) => {
                self.open::<u32, [u8; 12]>("backends_v3")?
                    .insert(id, sized(&value)?, 0)?
            }
            SocketAddr::V6(_) => {
                self.open::<u32, [u8; 24]>("backends_v3")?
                    .insert(id, sized(&value)?, 0)?
            }
        }
        Ok(())
    }

    /// Takes away slot 0, without which the others mean nothing.
    pub fn remove(&self) -> Result<()> {
        let key = self.key(0);
        match self.address {
            SocketAddr::V4(_) => self
                .open::<[u8; 12], [u8; 12]>("services_v2")?
                .remove(&sized(&key)?)?,
            SocketAddr::V6(_) => self
                .open::<[u8; 24], [u8; 12]>("services_v2")?
                .remove(&sized(&key)?)?,
        }
        Ok(())
    }

    /// Pins a map with longer values in the services map's place. The programs keep the old one.
    pub fn pin_other_layout(&self) -> Result<()> {
        let pin = self.pin("services_v2");
        fs::remove_file(&pin)?;
        Ok(HashMap::<MapData, [u8; 12], [u8; 16]>::create(16, 0)?.pin(pin)?)
    }

    fn set_slot(&self, slot: u16, id: u32, count: u16) -> Result<()> {
        let key = self.key(slot);
        let value = [
            &id.to_ne_bytes()[..],
            &count.to_ne_bytes(),
            &[0, 0, 0, self.flags2, 0, 0],
        ]
        .concat();
        let value = sized::<12>(&value)?;
        match self.address {
            SocketAddr::V4(_) => {
                self.open::<[u8; 12], [u8; 12]>("services_v2")?
                    .insert(sized(&key)?, value, 0)?
            }
            SocketAddr::V6(_) => {
                self.open::<[u8; 24], [u8; 12]>("services_v2")?
                    .insert(sized(&key)?, value, 0)?
            }
        }
        Ok(())
    }

    fn free_id(&self) -> Result<u32> {
        let last = match self.address {
            SocketAddr::V4(_) => self
                .open::<u32, [u8; 12]>("backends_v3")?
                .keys()
                .flatten()
                .max(),
            SocketAddr::V6(_) => self
                .open::<u32, [u8; 24]>("backends_v3")?
                .keys()
                .flatten()
                .max(),
        };
        Ok(last.unwrap_or(100) + 1)
    }

    fn key(&self, slot: u16) -> Vec<u8> {
        [
            &bytes(self.address)[..],
            &slot.to_ne_bytes(),
            &[self.protocol, 0, 0, 0],
        ]
        .concat()
    }

    fn pin(&self, map: &str) -> PathBuf {
        let version = if self.address.is_ipv4() { 4 } else { 6 };
        self.pins.join(format!("cilium_lb{version}_{map}"))
    }

    fn open<K: aya::Pod, V: aya::Pod>(&self, map: &str) -> Result<HashMap<MapData, K, V>> {
        let map = MapData::from_pin(self.pin(map)).context("the node has no balancer")?;
        Ok(Map::from_map_data(map)?.try_into()?)
    }
}

fn bytes(address: SocketAddr) -> Vec<u8> {
    let port = address.port().to_be_bytes();
    match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &port].concat(),
        IpAddr::V6(ip) => [&ip.octets()[..], &port].concat(),
    }
}

fn sized<const N: usize>(bytes: &[u8]) -> Result<[u8; N]> {
    Ok(bytes.try_into()?)
}

//! The parts of a lab that scenarios restart and swap: the apiservers and the dataplane.

use anyhow::Result;

use super::{Daemon, Dataplane, Extras, Lab, Route, dataplane::Agent, lock};

#[derive(Default)]
pub(super) struct ControlPlane {
    /// One for each control-plane node, or none while they are stopped. Likewise the agents.
    apiservers: Vec<Daemon>,
    extras: Extras,
    agents: Vec<Agent>,
    dataplane: Dataplane,
}

impl Lab {
    pub fn stop_apiservers(&self) {
        lock(&self.control).apiservers.clear();
    }

    /// Starts every apiserver anew, in a new cgroup, and returns when they are ready. The extras
    /// last until the scenario ends.
    pub fn restart_apiservers(&self, extras: &Extras) -> Result<()> {
        let mut control = lock(&self.control);
        control.apiservers.clear();
        control.extras = extras.clone();
        for node in &self.control_planes {
            control
                .apiservers
                .push(self.cluster.start_apiserver(node, extras)?);
        }
        for (node, apiserver) in self.control_planes.iter().zip(&mut control.apiservers) {
            let api = self.cluster.api(node)?;
            apiserver.until("kube-apiserver", || Ok(api.ready()))?;
        }
        // A new kube-proxy is back sooner than the old one's watches.
        if matches!(
            control.dataplane,
            Dataplane::Iptables | Dataplane::Nftables | Dataplane::Ipvs
        ) {
            self.start_agents(&mut control)?;
        }
        Ok(())
    }

    pub(super) fn restore_apiservers(&self) -> Result<()> {
        let control = lock(&self.control);
        let untouched = !control.apiservers.is_empty() && control.extras == Extras::default();
        drop(control);
        if untouched {
            Ok(())
        } else {
            self.restart_apiservers(&Extras::default())
        }
    }

    /// Looks at the first apiserver's process: its log, pid or cgroup.
    pub fn apiserver<T>(&self, look: impl FnOnce(&mut Daemon) -> T) -> Option<T> {
        lock(&self.control).apiservers.first_mut().map(look)
    }

    pub fn dataplane(&self) -> Dataplane {
        lock(&self.control).dataplane
    }

    /// Runs this dataplane on the control-plane nodes, with nothing left of another.
    pub fn use_dataplane(&self, dataplane: Dataplane) -> Result<()> {
        let mut control = lock(&self.control);
        if control.dataplane == dataplane {
            return control
                .agents
                .iter_mut()
                .try_for_each(|agent| agent.set_frozen(false));
        }
        for (node, agent) in self.control_planes.iter().zip(control.agents.drain(..)) {
            agent.remove(node)?;
        }
        control.dataplane = dataplane;
        self.start_agents(&mut control)
    }

    fn start_agents(&self, control: &mut ControlPlane) -> Result<()> {
        control.agents.clear();
        for node in &self.control_planes {
            let kubeconfig =
                self.cluster
                    .kubeconfig(node, "system:kube-proxy", "system:proxies")?;
            control
                .agents
                .push(Agent::start(control.dataplane, node, &kubeconfig)?);
        }
        Ok(())
    }

    /// Keeps the dataplane from following the API, until the next [`Self::converge`].
    pub fn freeze_dataplane(&self) -> Result<()> {
        lock(&self.control)
            .agents
            .iter_mut()
            .try_for_each(|agent| agent.set_frozen(true))
    }

    /// Returns once every control-plane node translates as `route` says.
    pub fn converge(&self, route: &Route) -> Result<()> {
        let mut control = lock(&self.control);
        let mut agents = self.control_planes.iter().zip(&mut control.agents);
        agents.try_for_each(|(node, agent)| agent.converge(node, route))
    }
}

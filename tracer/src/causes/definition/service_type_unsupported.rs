//! `service-type-unsupported`: the apiserver cannot resolve this kind of Service. Dialling ClusterIPs
//! it refuses a headless one, and dialling endpoints an ExternalName.

use super::dials_endpoints;
use crate::causes::Verdict;
use crate::finding::{Cause, Evidence, EvidenceKind};
use crate::timeline::Cluster;
use crate::trace::{ObjectName, Service, Time};

pub(super) fn verdict(
    cluster: &Cluster,
    name: &ObjectName,
    service: &Service,
    time: Time,
) -> Option<Verdict> {
    if !service.headless && service.external_name.is_none() {
        return None;
    }
    let (state, summary, fix) = match (&service.external_name, dials_endpoints(cluster, time)) {
        (None, false) if service.headless => (
            "clusterIP is None".to_owned(),
            "The Service is headless, so the apiserver has no ClusterIP to dial.",
            "Call a Service that has a ClusterIP. clusterIP cannot be changed, so recreate this one or add a second.",
        ),
        (Some(external), true) => (
            format!("an ExternalName for {external}"),
            "The apiserver runs with --enable-aggregator-routing, under which it refuses an ExternalName Service.",
            "Call the server by a url in the clientConfig, or through a Service with endpoints.",
        ),
        _ => return None,
    };
    let evidence = Evidence::about(EvidenceKind::Service, name, state);
    Some(
        Verdict::new(Cause::ServiceTypeUnsupported, summary, fix)
            .proven_if(true)
            .showing([evidence]),
    )
}

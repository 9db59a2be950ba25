//! A travel agency that books a hotel, a car and a flight, and then charges a card.
//!
//! It builds on what the [`shop`](crate::shop) shows. Read [`flow`] first, and then:
//!
//! - [`trips`], which owns the saga;
//! - [`suppliers`], for parallel steps, skipped steps and a child saga;
//! - [`billing`], for a step that calls another company and may have to wait for a webhook.
//!
//! [`provider`] is the API of that company, and [`sandbox`] stands in for its servers.

pub mod billing;
pub mod capacity;
pub mod flow;
pub mod provider;
pub mod sandbox;
pub mod simulation;
pub mod suppliers;
pub mod traffic;
pub mod trips;

use self::provider::Client;
use crate::launch::{ServiceSpec, Settings};

const PROVIDER_URL_VARIABLE: &str = "TRIP_PROVIDER_URL";
const BILLING_URL_VARIABLE: &str = "TRIP_BILLING_URL";

/// The agency's services, and the sandbox card provider.
pub const SERVICES: [ServiceSpec; 6] = [
    ServiceSpec {
        name: "trips",
        handlers: |builder, _| builder.handle(trips::Trips),
        routes: |service, settings| trips::routes(service, settings.deadline),
    },
    ServiceSpec {
        name: "hotel",
        handlers: |builder, _| builder.handle(suppliers::Hotel),
        routes: |service, _| capacity::routes(service),
    },
    ServiceSpec {
        name: "car",
        handlers: |builder, _| builder.handle(suppliers::CarHire),
        routes: |service, _| capacity::routes(service),
    },
    ServiceSpec {
        name: "flight",
        handlers: |builder, _| builder.handle(suppliers::Airline),
        routes: |service, _| capacity::routes(service),
    },
    ServiceSpec {
        name: "billing",
        handlers: |builder, settings| {
            let provider = client_for(PROVIDER_URL_VARIABLE, settings);
            builder.handle(billing::Billing { provider })
        },
        routes: |service, _| billing::routes(service),
    },
    ServiceSpec {
        name: "provider",
        handlers: |builder, settings| {
            let billing = client_for(BILLING_URL_VARIABLE, settings);
            builder.handle(sandbox::Webhooks { billing })
        },
        routes: |service, _| sandbox::routes(service),
    },
];

/// A client for the URL in an environment variable, or for this process if the variable is unset.
fn client_for(variable: &str, settings: &Settings) -> Client {
    let url = std::env::var(variable).unwrap_or_else(|_| settings.url.clone());
    Client::new(url)
}

/// Refuses a URL that is set but empty, which would otherwise fail only at the first charge.
pub fn validate_url_variables() -> pavane::Result<()> {
    for variable in [PROVIDER_URL_VARIABLE, BILLING_URL_VARIABLE] {
        if std::env::var(variable).is_ok_and(|url| url.trim().is_empty()) {
            let problem = format!("{variable} is set but empty: give it a value, or unset it");
            return pavane::fatal(problem);
        }
    }
    Ok(())
}

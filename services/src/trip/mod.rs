//! A travel agency: parallel steps, a child saga, and a card provider that is reached over HTTP.

pub mod billing;
pub mod capacity;
pub mod flow;
pub mod provider;
pub mod simulation;
pub mod traffic;
pub mod trips;

use crate::launch::Part;

/// Refuses a URL that is set but empty, which would otherwise fail only when the first card is charged.
pub fn check_variables() -> pavane::Result<()> {
    for variable in ["TRIP_PROVIDER_URL", "TRIP_BILLING_URL"] {
        if std::env::var(variable).is_ok_and(|url| url.trim().is_empty()) {
            return pavane::fatal(format_args!(
                "{variable} is set but empty: give it a value, or unset it"
            ));
        }
    }
    Ok(())
}

/// Where another part is: at the URL in this variable, or else in this process.
fn url(variable: &str, setting: &crate::launch::Setting) -> String {
    std::env::var(variable).unwrap_or_else(|_| setting.url.clone())
}

pub const PARTS: [Part; 6] = [
    Part {
        name: "trips",
        handlers: |service, _| service.handle(trips::Trips),
        routes: trips::routes,
    },
    Part {
        name: "hotel",
        handlers: |service, _| service.handle(capacity::Hotel),
        routes: capacity::routes,
    },
    Part {
        name: "car",
        handlers: |service, _| service.handle(capacity::Cars),
        routes: capacity::routes,
    },
    Part {
        name: "flight",
        handlers: |service, _| service.handle(capacity::Airline),
        routes: capacity::routes,
    },
    Part {
        name: "billing",
        handlers: |service, setting| {
            service.handle(billing::Billing(provider::Client::new(url(
                "TRIP_PROVIDER_URL",
                setting,
            ))))
        },
        routes: billing::routes,
    },
    Part {
        name: "provider",
        handlers: |service, setting| {
            service.handle(provider::Webhooks(provider::Client::new(url(
                "TRIP_BILLING_URL",
                setting,
            ))))
        },
        routes: provider::routes,
    },
];

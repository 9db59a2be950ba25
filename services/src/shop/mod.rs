//! A shop whose checkout is a saga across four services.
//!
//! Read [`flow`] first. Then read the services of its steps in order: [`orders`], [`inventory`],
//! [`payments`] and [`shipping`]. The other three services have no step in the saga:
//! [`notifications`] reacts to events, [`analytics`] keeps a view of them, and [`customers`] shows
//! writes that check a version.
//!
//! Each service has a store of its own, and shares nothing with the others but events.

pub mod analytics;
pub mod customers;
pub mod flow;
pub mod inventory;
pub mod notifications;
pub mod orders;
pub mod payments;
pub mod shipping;
pub mod simulation;
pub mod traffic;

use self::flow::{CustomerChanged, OrderConfirmed, ProductListed};
use crate::launch::ServiceSpec;

/// The shop's services.
///
/// Pavane learns the events of a step from the saga. `emits` declares any other event that a
/// service sends, so that `shop asyncapi` and `pavane check` know of it too.
pub const SERVICES: [ServiceSpec; 7] = [
    ServiceSpec {
        name: "orders",
        handlers: |builder, _| builder.handle(orders::Orders).emits::<OrderConfirmed>(),
        routes: |service, settings| orders::routes(service, settings.deadline),
    },
    ServiceSpec {
        name: "inventory",
        handlers: |builder, _| {
            builder
                .handle(inventory::Inventory)
                .emits::<ProductListed>()
        },
        routes: |service, _| inventory::routes(service),
    },
    ServiceSpec {
        name: "payments",
        handlers: |builder, _| builder.handle(payments::Payments),
        routes: |service, _| payments::routes(service),
    },
    ServiceSpec {
        name: "shipping",
        handlers: |builder, _| builder.handle(shipping::Shipping),
        routes: |service, _| shipping::routes(service),
    },
    ServiceSpec {
        name: "notifications",
        handlers: |builder, _| builder.handle(notifications::Mailer),
        routes: |service, _| notifications::routes(service),
    },
    ServiceSpec {
        name: "customers",
        handlers: |builder, _| {
            builder
                .handle(customers::Directory)
                .emits::<CustomerChanged>()
        },
        routes: |service, _| customers::routes(service),
    },
    ServiceSpec {
        name: "analytics",
        handlers: |builder, _| builder.handle(analytics::Sales),
        routes: |service, _| analytics::routes(service),
    },
];

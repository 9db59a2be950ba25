//! Keeps strangers, and strangers' web pages, away from routes that can move money.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use headers::authorization::{Basic, Bearer};
use headers::{Authorization, HeaderMapExt};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;

use super::refusal;
use crate::config::empty_setting;
use crate::{Error, ErrorKind};

const MIN_TOKEN_BYTES: usize = 16;

/// Every response gets these.
const SECURITY_HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'self'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

/// Decides who may use a server's routes.
///
/// With a token, each request must carry it, as a bearer token or as the password of basic
/// authentication. Without one, the server must listen on loopback, and each request must name a
/// loopback host. Either way, a page of another site cannot change anything.
#[derive(Clone)]
pub struct Guard {
    token: Option<Arc<str>>,
}

impl Guard {
    /// A guard for the routes on this listener. `setting` tells a user where the token is set, in
    /// an error's message.
    ///
    /// It fails with [`Error::Config`] if the token is shorter than 16 bytes, or if there is none
    /// and the address is not loopback.
    pub fn new(listener: &TcpListener, token: Option<&str>, setting: &str) -> Result<Self, Error> {
        let invalid = |message: String| Error::new(ErrorKind::InvalidSetting, message);
        let address = listener.local_addr().map_err(|error| {
            invalid(format!("the listener has no address: {error}")).with_source(error)
        })?;

        match token.map(str::trim) {
            None if address.ip().is_loopback() => Ok(Self { token: None }),
            None => Err(invalid(format!(
                "{address} is not a loopback address, so {setting} must be set"
            ))),
            Some("") => Err(empty_setting(setting)),
            Some(token) if token.len() < MIN_TOKEN_BYTES => Err(invalid(format!(
                "{setting} must have at least {MIN_TOKEN_BYTES} characters"
            ))),
            Some(token) => Ok(Self {
                token: Some(token.into()),
            }),
        }
    }

    /// Applies the guard to every route.
    pub fn protect(self, routes: Router) -> Router {
        routes.layer(middleware::from_fn_with_state(self, guard_request))
    }

    /// The response that refuses this request, unless the request is allowed.
    fn refusal_of(&self, request: &Request) -> Option<Response> {
        let host = host_of(request);
        if let Some(token) = &self.token {
            if !carries_token(request, token) {
                return Some(ask_for_token());
            }
        } else if !is_loopback(host) {
            // This stops DNS rebinding: a page whose own name was made to resolve to 127.0.0.1
            // still sends that name.
            return Some(refusal(
                StatusCode::FORBIDDEN,
                "without a token, the host must be localhost or a loopback address",
            ));
        }

        if is_cross_site(request, host) && !request.method().is_safe() {
            return Some(refusal(
                StatusCode::FORBIDDEN,
                "another site's page cannot change anything here",
            ));
        }
        None
    }
}

async fn guard_request(State(guard): State<Guard>, request: Request, next: Next) -> Response {
    let mut response = match guard.refusal_of(&request) {
        Some(refusal) => refusal,
        None => next.run(request).await,
    };
    for (name, value) in SECURITY_HEADERS {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    response
}

/// A header's value. One that is not text reads as empty, which no check accepts.
fn header_text<'r>(request: &'r Request, name: &str) -> Option<&'r str> {
    let value = request.headers().get(name)?;
    Some(value.to_str().unwrap_or_default())
}

/// HTTP/1 names the host in a header, and HTTP/2 in the URI.
fn host_of(request: &Request) -> &str {
    if let Some(host) = header_text(request, "host") {
        return host;
    }
    request.uri().authority().map_or("", Authority::as_str)
}

fn carries_token(request: &Request, token: &str) -> bool {
    let is_token = |given: &str| bool::from(given.as_bytes().ct_eq(token.as_bytes()));
    let headers = request.headers();
    if let Some(bearer) = headers.typed_get::<Authorization<Bearer>>() {
        return is_token(bearer.token());
    }
    if let Some(basic) = headers.typed_get::<Authorization<Basic>>() {
        return is_token(basic.password());
    }
    false
}

fn ask_for_token() -> Response {
    let mut response = refusal(
        StatusCode::UNAUTHORIZED,
        "give the token as a bearer token, or as the password",
    );
    response.headers_mut().insert(
        header::WWW_AUTHENTICATE,
        HeaderValue::from_static("Basic realm=\"Pavane\""),
    );
    response
}

/// Whether a browser says that a page of another site made the request. Older browsers send only
/// `Origin`.
fn is_cross_site(request: &Request, host: &str) -> bool {
    if let Some(site) = header_text(request, "sec-fetch-site") {
        return !matches!(site, "same-origin" | "none");
    }
    let Some(origin) = header_text(request, "origin") else {
        return false;
    };
    match origin.split_once("://") {
        Some((_scheme, origin_host)) => origin_host != host,
        None => true,
    }
}

fn is_loopback(host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else {
        return false;
    };
    let name = authority.host();
    if name.eq_ignore_ascii_case("localhost") {
        return true;
    }
    let address = name.trim_matches(['[', ']']).parse::<IpAddr>();
    address.is_ok_and(|address| address.is_loopback())
}

//! Keeps strangers, and strangers' web pages, away from routes that can move money.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use headers::authorization::{Basic, Bearer};
use headers::{Authorization, HeaderMapExt};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;

use super::refusal;
use crate::Error;
use crate::ErrorKind;
use crate::config::empty_setting;

const LEAST_TOKEN_BYTES: usize = 16;
const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'self'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

/// The rules for an address: a token, or else loopback alone; and no changes from another site's page.
#[derive(Clone)]
pub struct Guard {
    token: Option<Arc<str>>,
}

impl Guard {
    /// Refuses an address other than loopback unless there is a token. `setting` is where a user sets one.
    pub fn new(listener: &TcpListener, token: Option<&str>, setting: &str) -> Result<Self, Error> {
        let address = listener
            .local_addr()
            .map_err(|error| Error::new(ErrorKind::InvalidSetting, error.to_string()))?;
        match token.map(str::trim) {
            Some("") => Err(empty_setting(setting)),
            None if !address.ip().is_loopback() => Err(Error::new(
                ErrorKind::InvalidSetting,
                format!("{address} is not a loopback address, so {setting} must be set"),
            )),
            Some(token) if token.len() < LEAST_TOKEN_BYTES => Err(Error::new(
                ErrorKind::InvalidSetting,
                format!("{setting} must have at least {LEAST_TOKEN_BYTES} characters"),
            )),
            token => Ok(Self {
                token: token.map(Arc::from),
            }),
        }
    }

    /// Applies the rules to every route.
    pub fn protect(self, routes: Router) -> Router {
        routes.layer(middleware::from_fn(move |request: Request, next: Next| {
            let refused = self.refuse(&request);
            async move {
                let mut response = match refused {
                    Some(response) => response,
                    None => next.run(request).await,
                };
                response
                    .headers_mut()
                    .extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
                response
            }
        }))
    }

    fn refuse(&self, request: &Request) -> Option<Response> {
        let headers = request.headers();
        let text = |name: &str| {
            headers
                .get(name)
                .map(|value| value.to_str().unwrap_or_default())
        };
        let host = text("host")
            .or(request.uri().authority().map(Authority::as_str))
            .unwrap_or_default();
        if let Some(token) = &self.token {
            let bearer = headers
                .typed_get::<Authorization<Bearer>>()
                .map(|given| given.token().to_owned());
            let given = bearer.or(headers
                .typed_get::<Authorization<Basic>>()
                .map(|given| given.password().to_owned()));
            if !given.is_some_and(|given| given.as_bytes().ct_eq(token.as_bytes()).into()) {
                let mut response = refusal(
                    StatusCode::UNAUTHORIZED,
                    "give the token as a bearer token, or as the password",
                );
                response.headers_mut().insert(
                    header::WWW_AUTHENTICATE,
                    HeaderValue::from_static("Basic realm=\"Pavane\""),
                );
                return Some(response);
            }
        } else if !is_loopback(host) {
            // A page whose own name was made to resolve to 127.0.0.1 still sends that name.
            return Some(refusal(
                StatusCode::FORBIDDEN,
                "without a token, the host must be localhost or a loopback address",
            ));
        }
        let is_cross_site = match (text("sec-fetch-site"), text("origin")) {
            (Some(site), _) => !matches!(site, "same-origin" | "none"),
            (None, origin) => origin.is_some_and(|origin| {
                origin
                    .split_once("://")
                    .is_none_or(|(_, origin)| origin != host)
            }),
        };
        (is_cross_site && !request.method().is_safe()).then(|| {
            refusal(
                StatusCode::FORBIDDEN,
                "another site's page cannot change anything here",
            )
        })
    }
}

fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|host| {
        let address = host
            .host()
            .trim_matches(['[', ']'])
            .parse::<std::net::IpAddr>();
        host.host().eq_ignore_ascii_case("localhost")
            || address.is_ok_and(|address| address.is_loopback())
    })
}

//! What surrounds every page: the header, and the dialog for operator commands.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use maud::{DOCTYPE, Markup, html};
use pavane::Error;

use crate::app::App;

/// An entry of the navigation bar.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Section {
    Overview,
    Sagas,
    Flows,
    Parked,
    Services,
}

impl Section {
    const ALL: [Self; 5] = [
        Self::Overview,
        Self::Sagas,
        Self::Flows,
        Self::Parked,
        Self::Services,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Overview => "Overview",
            Self::Sagas => "Sagas",
            Self::Flows => "Flows",
            Self::Parked => "Parked",
            Self::Services => "Services",
        }
    }

    fn path(self) -> &'static str {
        match self {
            Self::Overview => "/",
            Self::Sagas => "/sagas",
            Self::Flows => "/flows",
            Self::Parked => "/parked",
            Self::Services => "/services",
        }
    }
}

/// Makes a section's own page from its content, or from the error that kept it from being drawn.
pub fn render(app: &App, section: Section, content: Result<Markup, Error>) -> Response {
    render_titled(app, section, section.name(), content)
}

/// As [`render`], for a page within a section.
pub fn render_titled(
    app: &App,
    section: Section,
    title: &str,
    content: Result<Markup, Error>,
) -> Response {
    let (status, content) = match content {
        Ok(content) => (StatusCode::OK, content),
        Err(error) => {
            let content = html! {
                h1 { (title) }
                p.notice.bad { (error) }
            };
            (error.into_response().status(), content)
        }
    };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Pavane" }
                link rel="icon" href="/icon.svg";
                link rel="stylesheet" href="/style.css";
                script src="/live.js" defer {}
            }
            body {
                (header(app, section))
                p #outcome.notice role="status" hidden {}
                main { (content) }
                (command_dialog())
            }
        }
    };
    (status, page).into_response()
}

fn header(app: &App, current: Section) -> Markup {
    html! {
        header {
            a.brand href="/" {
                img src="/icon.svg" alt="" width="22" height="22";
                "Pavane"
            }
            nav {
                @for section in Section::ALL {
                    @if section == current {
                        a href=(section.path()) aria-current="page" { (section.name()) }
                    } @else {
                        a href=(section.path()) { (section.name()) }
                    }
                }
            }
            form action="/sagas" role="search" {
                input type="search" name="q" placeholder="Find a saga" aria-label="Find a saga";
            }
            span.muted title="Namespace" { (app.namespace) }
            span #live { "live" }
            button #theme type="button" aria-label="Switch between light and dark" { "◐" }
        }
    }
}

/// The script fills this in and opens it when a button with `data-action` is clicked.
fn command_dialog() -> Markup {
    html! {
        dialog {
            form method="dialog" {
                h2 {}
                p.muted #effect {}
                label { "Your name" input name="by" required; }
                label { "Why" input name="why" required; }
                fieldset #answer {
                    label {
                        "The step"
                        select name="ending" {
                            option { "succeeded" }
                            option { "rejected" }
                        }
                    }
                    label {
                        "With this event body (JSON)"
                        textarea name="body" rows="5" { "{}" }
                    }
                }
                .actions {
                    button.primary value="send" { "Send the command" }
                    button value="cancel" formnovalidate { "Cancel" }
                }
            }
        }
    }
}

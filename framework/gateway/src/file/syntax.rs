//! The gateway's TOML file as it is written, before anything is checked.

use std::num::NonZeroU32;

use serde::Deserialize;
use toml::Spanned;

/// A string that knows its place in the file, so that an error can name its line.
pub type Text = Spanned<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WrittenFile {
    pub service: Option<Text>,
    pub listen: Option<String>,
    pub url: Option<Text>,
    pub saga: Vec<WrittenSaga>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WrittenSaga {
    pub kind: Text,
    pub deadline: Option<Text>,
    pub step: Vec<WrittenStep>,
    #[serde(default)]
    pub guest: Vec<WrittenGuest>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WrittenStep {
    pub name: Text,
    pub on: Vec<Text>,
    #[serde(default)]
    pub after: Vec<Text>,
    pub emits: Text,
    pub rejects: Option<Text>,
    #[serde(default)]
    pub pivot: bool,
    pub deadline: Option<Text>,
    pub forward: Option<Text>,
    pub compensate: Option<Text>,
    pub complete: Option<Text>,
    pub timeout: Option<Text>,
    pub attempts: Option<NonZeroU32>,
    pub concurrency: Option<NonZeroU32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WrittenGuest {
    pub name: Text,
    pub compensate: Option<Text>,
    pub complete: Option<Text>,
}

//! The syntax of `saga!`.

use pavane_protocol::check_token;
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{
    Attribute, Error, Ident, LitStr, Path, Result, Token, Visibility, braced, parenthesized, token,
};

use crate::literal::{self, TimeLimit};

syn::custom_keyword!(after);

const EITHER_TRIGGER: &str = "a step waits for all of its triggers, and cannot take one or the \
    other: write `A + B` to wait for both, or make the two cases one event with an enum in it";

const SECOND_REJECTION: &str = "a step has one output and at most one rejection, as in \
    `=> Output | Rejection`: make either one an enum, with a variant for each case";

/// `pub Name(options) { steps }`
pub struct Saga {
    pub attributes: Vec<Attribute>,
    pub visibility: Visibility,
    pub name: Ident,
    pub kind: Option<LitStr>,
    pub deadline: Option<TimeLimit>,
    pub steps: Vec<Step>,
}

/// `Name: A + B after C, D => Output | Rejection, options;`
pub struct Step {
    pub attributes: Vec<Attribute>,
    pub name: Ident,
    pub triggers: Vec<Path>,
    pub after: Vec<Ident>,
    pub output: Path,
    pub rejection: Option<Path>,
    pub pivot: bool,
    pub deadline: Option<TimeLimit>,
    pub child: Option<Path>,
}

/// Reads the `= value` of an option.
fn value<T: Parse>(input: ParseStream) -> Result<T> {
    input.parse::<Token![=]>()?;
    input.parse()
}

/// Refuses a `|` at this place, and says what to write instead.
fn refuse_bar(input: ParseStream, advice: &str) -> Result<()> {
    if input.peek(Token![|]) {
        return Err(input.error(advice));
    }
    Ok(())
}

impl Parse for Saga {
    fn parse(input: ParseStream) -> Result<Self> {
        let mut saga = Self {
            attributes: Attribute::parse_outer(input)?,
            visibility: input.parse()?,
            name: input.parse()?,
            kind: None,
            deadline: None,
            steps: Vec::new(),
        };
        if input.peek(token::Paren) {
            let options;
            parenthesized!(options in input);
            saga.parse_options(&options)?;
        }

        let body;
        braced!(body in input);
        let steps = Punctuated::<Step, Token![;]>::parse_terminated(&body)?;
        saga.steps = steps.into_iter().collect();
        Ok(saga)
    }
}

impl Saga {
    fn parse_options(&mut self, input: ParseStream) -> Result<()> {
        while !input.is_empty() {
            let key: Ident = input.parse()?;
            match key.to_string().as_str() {
                "deadline" => self.deadline = Some(value(input)?),
                "kind" => {
                    input.parse::<Token![=]>()?;
                    self.kind = Some(literal::checked(input, check_token)?);
                }
                _ => return Err(Error::new(key.span(), "expected `deadline` or `kind`")),
            }
            input.parse::<Option<Token![,]>>()?;
        }
        Ok(())
    }

    /// The kind as given, or else the name in snake case.
    pub fn kind(&self) -> String {
        if let Some(kind) = &self.kind {
            return kind.value();
        }
        let mut snake_case = String::new();
        for letter in self.name.to_string().chars() {
            if letter.is_uppercase() && !snake_case.is_empty() {
                snake_case.push('_');
            }
            snake_case.extend(letter.to_lowercase());
        }
        snake_case
    }
}

impl Parse for Step {
    fn parse(input: ParseStream) -> Result<Self> {
        let attributes = Attribute::parse_outer(input)?;
        let name = input.parse()?;
        input.parse::<Token![:]>()?;

        let triggers = Punctuated::<Path, Token![+]>::parse_separated_nonempty(input)?;
        refuse_bar(input, EITHER_TRIGGER)?;
        let mut after = Punctuated::<Ident, Token![,]>::new();
        if input.parse::<Option<after>>()?.is_some() {
            after = Punctuated::parse_separated_nonempty(input)?;
        }

        input.parse::<Token![=>]>()?;
        let output = input.parse()?;
        let mut rejection = None;
        if input.parse::<Option<Token![|]>>()?.is_some() {
            rejection = Some(input.parse()?);
        }
        refuse_bar(input, SECOND_REJECTION)?;

        let mut step = Self {
            attributes,
            name,
            triggers: triggers.into_iter().collect(),
            after: after.into_iter().collect(),
            output,
            rejection,
            pivot: false,
            deadline: None,
            child: None,
        };
        step.parse_options(input)?;
        Ok(step)
    }
}

impl Step {
    fn parse_options(&mut self, input: ParseStream) -> Result<()> {
        while input.parse::<Option<Token![,]>>()?.is_some() {
            let key: Ident = input.parse()?;
            match key.to_string().as_str() {
                "pivot" => self.pivot = true,
                "deadline" => self.deadline = Some(value(input)?),
                "child" => self.child = Some(value(input)?),
                _ => {
                    let expected = "expected `pivot`, `deadline` or `child`";
                    return Err(Error::new(key.span(), expected));
                }
            }
        }
        Ok(())
    }
}

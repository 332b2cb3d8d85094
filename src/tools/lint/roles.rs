//! Walks a parsed query to find the role of each selector in it.

use promql_parser::parser::token::{T_DIV, T_LOR};
use promql_parser::parser::{Expr, VectorSelector, parse};

use super::query::Selector;

/// The most operands of one `or` that are considered as fallbacks for a selector.
pub const MAX_ALTERNATIVES: usize = 16;

/// How a query uses a selector. The numbers are the indexes of other selectors in the same query.
#[derive(Clone, Default)]
pub struct SelectorRole {
    /// The other operands of each `or` above it.
    pub alternatives: Vec<Vec<usize>>,
    /// The selector that it is divided by, where neither side takes a rate.
    pub divisor: Option<usize>,
    /// Whether it is inside `histogram_quantile`.
    pub in_quantile: bool,
}

/// Parses `parsable`, in which `m0` stands for the first of `selectors` and so on, and sets each selector's
/// role. The error is the parser's message.
pub fn assign(parsable: &str, selectors: &mut [Selector]) -> Result<(), String> {
    walk(&parse(parsable)?, selectors);
    Ok(())
}

/// Sets the roles that `expr` implies, and returns the indexes of the selectors under it.
fn walk(expr: &Expr, selectors: &mut [Selector]) -> Vec<usize> {
    let below = match expr {
        Expr::VectorSelector(selector) => Vec::from_iter(selector_index(selector)),
        Expr::MatrixSelector(matrix) => Vec::from_iter(selector_index(&matrix.vs)),
        Expr::Binary(binary) if binary.op.id() == T_LOR => {
            let operands: Vec<_> =
                operands(expr).into_iter().map(|operand| walk(operand, selectors)).collect();
            for (position, operand) in operands.iter().enumerate() {
                let others = operands[..position]
                    .iter()
                    .chain(&operands[position + 1..])
                    .take(MAX_ALTERNATIVES)
                    .cloned();
                for &index in operand {
                    selectors[index].role.alternatives.extend(others.clone());
                }
            }
            operands.concat()
        }
        Expr::Binary(binary) => {
            if binary.op.id() == T_DIV
                && let Some(dividend) = raw_selector(&binary.lhs)
                && let Some(divisor) = raw_selector(&binary.rhs)
            {
                selectors[dividend].role.divisor = Some(divisor);
            }
            [walk(&binary.lhs, selectors), walk(&binary.rhs, selectors)].concat()
        }
        Expr::Call(call) => call.args.args.iter().flat_map(|argument| walk(argument, selectors)).collect(),
        Expr::Aggregate(aggregate) => {
            aggregate.param.iter().chain([&aggregate.expr]).flat_map(|inner| walk(inner, selectors)).collect()
        }
        Expr::Paren(paren) => walk(&paren.expr, selectors),
        Expr::Unary(unary) => walk(&unary.expr, selectors),
        Expr::Subquery(subquery) => walk(&subquery.expr, selectors),
        _ => Vec::new(),
    };
    if matches!(expr, Expr::Call(call) if call.func.name == "histogram_quantile") {
        for &index in &below {
            selectors[index].role.in_quantile = true;
        }
    }
    below
}

/// Flattens a chain of `or` into its operands.
fn operands(expr: &Expr) -> Vec<&Expr> {
    match expr {
        Expr::Binary(or) if or.op.id() == T_LOR => [operands(&or.lhs), operands(&or.rhs)].concat(),
        _ => vec![expr],
    }
}

/// Returns the selector whose values `expr` passes on without taking a rate or a difference in time.
fn raw_selector(expr: &Expr) -> Option<usize> {
    match expr {
        Expr::VectorSelector(selector) if selector.offset.is_none() => selector_index(selector),
        Expr::Paren(paren) => raw_selector(&paren.expr),
        Expr::Aggregate(aggregate) => raw_selector(&aggregate.expr),
        Expr::Call(call) if call.func.name.starts_with("clamp") => raw_selector(call.args.args.first()?),
        Expr::Binary(binary) => match (&*binary.lhs, &*binary.rhs) {
            (Expr::NumberLiteral(_), other) | (other, Expr::NumberLiteral(_)) => raw_selector(other),
            (left, right) => raw_selector(right).and(raw_selector(left)),
        },
        _ => None,
    }
}

fn selector_index(selector: &VectorSelector) -> Option<usize> {
    selector.name.as_ref()?.strip_prefix('m')?.parse().ok()
}

//! What the parsed query says about each name in it.

use promql_parser::parser::token::{T_DIV, T_LOR};
use promql_parser::parser::{Expr, VectorSelector, parse};

use super::query::Selector;

/// A fallback further off than this is not seen.
pub const MAX_ALTERNATIVES: usize = 16;

/// The numbers are those of other selectors in the same query.
#[derive(Clone, Default)]
pub struct Role {
    /// The other operands of each `or` above it.
    pub alternatives: Vec<Vec<usize>>,
    /// What it is divided by, where neither side takes a rate.
    pub divisor: Option<usize>,
    pub in_quantile: bool,
}

/// `plain` has `m0` for the first of `selectors`, and so on.
pub fn describe(plain: &str, selectors: &mut [Selector]) -> Result<(), String> {
    walk(&parse(plain)?, selectors);
    Ok(())
}

/// Returns the selectors under `expr`.
fn walk(expr: &Expr, selectors: &mut [Selector]) -> Vec<usize> {
    let below = match expr {
        Expr::VectorSelector(selector) => Vec::from_iter(number(selector)),
        Expr::MatrixSelector(matrix) => Vec::from_iter(number(&matrix.vs)),
        Expr::Binary(binary) if binary.op.id() == T_LOR => {
            let operands: Vec<_> =
                operands(expr).into_iter().map(|operand| walk(operand, selectors)).collect();
            for (own, operand) in operands.iter().enumerate() {
                let others =
                    operands[..own].iter().chain(&operands[own + 1..]).take(MAX_ALTERNATIVES).cloned();
                operand.iter().for_each(|&index| selectors[index].role.alternatives.extend(others.clone()));
            }
            operands.concat()
        }
        Expr::Binary(binary) => {
            if let (T_DIV, Some(over), Some(under)) = (binary.op.id(), raw(&binary.lhs), raw(&binary.rhs)) {
                selectors[over].role.divisor = Some(under);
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
        below.iter().for_each(|&index| selectors[index].role.in_quantile = true);
    }
    below
}

fn operands(expr: &Expr) -> Vec<&Expr> {
    match expr {
        Expr::Binary(or) if or.op.id() == T_LOR => [operands(&or.lhs), operands(&or.rhs)].concat(),
        _ => vec![expr],
    }
}

/// The selector whose values `expr` passes on without taking a rate or a difference in time.
fn raw(expr: &Expr) -> Option<usize> {
    match expr {
        Expr::VectorSelector(selector) if selector.offset.is_none() => number(selector),
        Expr::Paren(paren) => raw(&paren.expr),
        Expr::Aggregate(aggregate) => raw(&aggregate.expr),
        Expr::Call(call) if call.func.name.starts_with("clamp") => raw(call.args.args.first()?),
        Expr::Binary(binary) => match (&*binary.lhs, &*binary.rhs) {
            (Expr::NumberLiteral(_), other) | (other, Expr::NumberLiteral(_)) => raw(other),
            (left, right) => raw(right).and(raw(left)),
        },
        _ => None,
    }
}

fn number(selector: &VectorSelector) -> Option<usize> {
    selector.name.as_ref()?.strip_prefix('m')?.parse().ok()
}

from types import SimpleNamespace

import pytest

from kenian_schemas.trace_tasks import Estimator
from kenian_workers.trace_estimation.comparison import compare_estimators


@pytest.mark.parametrize(("setup_time", "product_time"), [(0, 0.25), (0, 2), (8, 1), (4, 0.5)])
def test_equal_time_budgets_account_for_setup_and_product_cost(setup_time, product_time):
    def run_estimator(estimator, budget, seed):
        seconds = budget if estimator.method == "hutchinson" else setup_time + product_time * budget
        return SimpleNamespace(value=seed, products=budget, seconds=seconds, exact=False)

    by_products, by_time = compare_estimators(
        run_estimator, [Estimator(method="xtrace")], 32, [5, 6]
    )
    assert by_products.products == [32, 32]
    assert by_time.seconds == pytest.approx([32, 32], rel=0.12)
    assert by_time.values == [5, 6]

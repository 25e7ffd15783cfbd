"""Print the OpenAPI document. `make openapi` writes it to `api_schemas/openapi.json`."""

import json

from kenian_services.api.app import create_routes

if __name__ == "__main__":
    print(json.dumps(create_routes().openapi(), indent=1, ensure_ascii=False))
